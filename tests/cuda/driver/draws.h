// Tokens are compared with those of the same values as float64, which never meet the float32 code.
#pragma once

#include <numeric>

#include "fixtures.h"

namespace mdm::driver {

struct Case {
  SamplingParams params;
  RngKeys keys = kKeys;
  Scores scores = Scores::kNone;
  int token_stride = 1;
  int64_t draw_workspace = 640;  // Five rows of three tiles.
  std::vector<double> uniforms;
  Integers given;
};

inline Integers tokens_of(const Table& table, Format format, const Case& setup) {
  const Logits logits(table, format, setup.token_stride);
  Integers tokens(table.size());
  std::vector<double> stats(setup.scores == Scores::kNone ? 0 : RowStats::kCount * table.size());
  Sheet sheet(table.size());
  const Request request{setup.scores, sheet.canvas(), false, setup.uniforms.data(), setup.given.data()};
  run(Draw{logits.rows(), setup.params, setup.keys, request, tokens.data(), stats.data()}, setup.draw_workspace);
  for (size_t n = 0; n < table.size(); ++n) {
    expect(sheet.tokens[n] == (tokens[n] < 0 ? Sheet::kMask : tokens[n]), "canvas");
    expect(std::isnan(sheet.logprobs[n]) == (tokens[n] < 0 && !table[n].empty()), "canvas");
  }
  return tokens;
}

inline Integers compare(const Table& table, std::initializer_list<Format> formats, const Case& setup) {
  const Integers expected = tokens_of(table, Format::kFloat64, setup);
  for (const Format format : formats) expect(tokens_of(table, format, setup) == expected, "token");
  return expected;
}

// Every token is at the top, and the statistics and the upstream gradient are such that each gets -1.
inline void every_weight(int vocabulary) {
  Table table(3, std::vector<float>(vocabulary, 2));
  table[1].clear();
  const std::vector<double> cutoffs(3, 2), upstream(3, 1);
  const std::vector<int64_t> given(3, vocabulary - 1);
  std::vector<double> stats(3 * RowStats::kCount);
  for (int n = 0; n < 3; ++n) RowStats{0, 0, 0, 0, 0, 0, log(2.0)}.store(stats.data(), 3, n);
  for (const Format format : {Format::kFloat16, Format::kBFloat16, Format::kFloat32, Format::kFloat64}) {
    const Logits logits(table, format);
    std::vector<char> weights(3 * vocabulary * element_bytes(format));
    run(Gradient{{logits.rows()}, {stats.data(), cutoffs.data(), given.data(), upstream.data()}, weights.data()});
    for (int i = 0; i < 3 * vocabulary; ++i) {
      expect(fabs(stored_value(weights.data(), format, i) + (i / vocabulary != 1)) < 1e-15, "weight");
    }
  }
}

inline void every_option(int vocabulary) {
  Table table = random_rows(7, vocabulary);
  table[1].clear();
  table[2].back() = NAN;
  const std::vector<int32_t> excluded{0, 2, vocabulary - 1};
  const std::vector<double> temperatures{1, 1, 1, 0, 0.5, 1e-30, 3};
  std::vector<Case> cases(6);
  cases[1].params.gumbel = true;
  cases[1].params.exclude = {excluded.data(), 3, 0, vocabulary - 1};
  cases[2].scores = Scores::kRaw;
  cases[2].params.temperature = {0, temperatures.data(), 1};
  cases[2].token_stride = 2;
  cases[3].scores = Scores::kProcessed;
  cases[3].params.gumbel = true;
  cases[3].params.top_k = {4};
  cases[3].params.min_p = {0.1};
  cases[4].params.top_p = {0.83};
  cases[4].params.temperature = cases[2].params.temperature;
  cases[5].params.weights = true;
  cases[5].params.gumbel = true;
  cases[5].params.noise_floor = 0.1;
  for (const Case& setup : cases) compare(table, {Format::kBFloat16, Format::kFloat32}, setup);
  table[2].clear();
  compare(table, {Format::kFloat16}, {});
}

// Row 1 is skipped, and each of the last four has an option that is out of range.
inline void options_for_each_row(int vocabulary) {
  Table table = random_rows(10, vocabulary);
  table[1].clear();
  const std::vector<double> temperatures{1, 1, 0, 0.5, 2, 1, -1e-320, 1, 1, 1};
  const std::vector<double> top_p{1, 1, 0.9, 1, 0.4, 1, 1, NAN, 1, 1}, min_p{0, 0, 0, 0.2, 0, 0, 0, 0, 2, 0};
  const Integers top_k{3, 0, 0, INT64_MAX, 4, 0, 0, 0, 0, -1};
  const Integers seeds{1, 2, 3, 4, 5}, offsets{8, 9}, ids{9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
  Case setup;
  setup.params = {{0, temperatures.data(), 1}, {0, top_k.data(), 1}, {0, top_p.data(), 1}, {0, min_p.data(), 1}};
  setup.keys = {{0, seeds.data(), 2}, {0, offsets.data(), 5}, ids.data()};
  setup.scores = Scores::kFiltered;
  setup.given = {vocabulary - 1, 0, vocabulary, -1, 0, INT64_MIN, 0, 0, 0, 0};
  for (const bool gumbel : {false, true}) {
    setup.params.gumbel = gumbel;
    const Integers tokens = compare(table, {Format::kBFloat16}, setup);
    for (int n = 0; n < 10; ++n) expect((tokens[n] < 0) == (n == 1 || n >= 6), "token");
  }
}

// A mask over NaN draws what -inf in their place does.
inline void allowed_tokens(int vocabulary) {
  Table holed = random_rows(9, vocabulary), banned = holed;
  for (int n = 0; n < 9; ++n) {
    for (int token = n % 3; token < vocabulary; token += 3) {
      holed[n][token] = NAN;
      banned[n][token] = -INFINITY;
    }
  }
  holed[8].clear();
  banned[8].clear();
  Case setup;
  setup.scores = Scores::kRaw;
  setup.given.assign(9, vocabulary - 1);
  const Integers expected = tokens_of(banned, Format::kBFloat16, setup);
  for (const bool packed : {false, true}) {
    const Mask mask(holed, packed);
    setup.params.allowed = mask.mask();
    expect(compare(holed, {Format::kBFloat16}, setup) == expected, "token");
  }
}

// The emulated exp2 errs upwards on one half of these rows and downwards on the other, which moves the edge between
// the halves by about 1e-7.
inline void hairs_from_an_edge() {
  constexpr int kHalf = 1024;
  const float high = 0.02f, low = -0.05f;
  Table table(2, std::vector<float>(2 * kHalf, high));
  for (auto& row : table) std::fill(row.begin() + kHalf, row.end(), low);
  const double edge = 1 / (1 + std::exp(double{low} - high));
  Case inverse;
  inverse.uniforms = {edge - 1e-8, edge + 1e-8};
  compare(table, {Format::kFloat32}, inverse);
  for (const double top_p : inverse.uniforms) {
    Case filtered;
    filtered.params.top_p = {top_p};
    filtered.uniforms = {0.999, 0.999};
    compare(table, {Format::kFloat32}, filtered);
  }
}

// Two classes that each reach over every warp of a block.
inline void draws_by_class() {
  const Table table = random_rows(2, 1100);
  const Logits logits(table, Format::kBFloat16);
  std::vector<int32_t> members(1100), starts{0, 500, 1100};
  std::iota(members.begin(), members.end(), 0);
  std::vector<double> stats(ClassStats::kCount * 4);
  run(ClassDraw{{logits.rows(), {}, kKeys, {}, nullptr, stats.data()}, {members.data(), starts.data(), 2}});
  for (int i = 0; i < 4; ++i) {
    const auto row = table[i / 2].begin();
    expect(stats[i] == *std::max_element(row + starts[i % 2], row + starts[i % 2 + 1]), "top");
  }
}

// Guidance, a bias and penalties draw what the same values do when they are stored. Every result is exact in float32.
inline void fused_rows(int vocabulary, Format bias_format) {
  const Table table = random_rows(6, vocabulary), biases(table.rbegin(), table.rbegin() + 3);
  const int64_t last = vocabulary - 1, end_of_tile = std::min<int64_t>(last - 1, 1023);
  // The penalties are rewards. The last token leads only if more keys count than a warp has lanes.
  Integers keys{-2};
  keys.insert(keys.end(), 30, 2 * end_of_tile + 1);
  keys.insert(keys.end(), 8, 2 * last);
  keys.insert(keys.end(), 40, 2 * last + 1);
  const Logits logits(table, Format::kBFloat16), bias(biases, bias_format);
  Rows rows = logits.rows();
  rows.size = 3;
  rows.guidance = {3, 0.5};
  rows.bias = {bias.rows().values, bias_format, bias.rows().layout};
  rows.penalties = {keys.data(), static_cast<int>(keys.size()), 2, -1, -8};
  Table values(3, std::vector<float>(vocabulary));
  for (int i = 0; i < 3 * vocabulary; ++i)
    values[i / vocabulary][i % vocabulary] = rows.value(i / vocabulary, i % vocabulary);
  for (const bool gumbel : {false, true}) {
    Case setup;
    setup.params.gumbel = gumbel;
    setup.params.top_p = {gumbel ? 0.9 : 1};
    Integers tokens(3);
    run(Draw{rows, setup.params, kKeys, {}, tokens.data()});
    expect(tokens == tokens_of(values, Format::kFloat32, setup), "token");
  }
}

// Two blocks scan one row, and the last to finish reads what the other wrote.
inline void blocks_share_a_redo() {
  Case unsure;
  unsure.uniforms = {0};
  compare(random_rows(1, 5000), {Format::kFloat32}, unsure);
}

// More rows to redo than the grid has warps.
inline void many_redos() {
  Case all_undecided;
  all_undecided.draw_workspace = 1 << 20;
  all_undecided.uniforms.resize(20);
  compare(random_rows(20, 300), {Format::kFloat32}, all_undecided);
}

// In a flat row, a token with a lead of 0 wins. These rows hold a few such tokens.
inline void leads_of_zero() {
  Case race;
  race.params.gumbel = true;
  compare(Table(12, std::vector<float>(16000, 1.0f)), {Format::kBFloat16}, race);
}

}  // namespace mdm::driver
