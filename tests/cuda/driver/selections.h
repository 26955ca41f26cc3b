// The redo is compared with the same values as float64, which need none, and the ranking with a sort on the host.
#pragma once

#include <numeric>

#include "fixtures.h"

namespace mdm::driver {

inline SamplingParams greedy() { return {{0}}; }

inline Integers results_of(const Draw& draw, const Rule& rule, const Window& window, int64_t draw_workspace = 1 << 20) {
  Integers results(2 * draw.rows.size);
  run(Selection{draw, rule, window, results.data()}, draw_workspace);
  return results;
}

// Each sequence is a batch of its own.
inline void compare(const Table& table, const Rule& rule, int64_t count, int sequences = 1) {
  const auto results_in = [&](Format format) {
    const Logits logits(table, format);
    const Window window{static_cast<int>(table.size()) / sequences, {count}};
    return results_of({logits.rows(), greedy(), kKeys}, rule, window, 1);
  };
  expect(results_in(Format::kFloat32) == results_in(Format::kFloat64), "outcome");
}

inline std::vector<RowStats> exact_stats(const Table& table) {
  const Logits logits(table, Format::kFloat64);
  Integers tokens(table.size());
  std::vector<double> columns(RowStats::kCount * table.size());
  run(Draw{logits.rows(), greedy(), kKeys, {Scores::kRaw}, tokens.data(), columns.data()});
  std::vector<RowStats> stats;
  for (size_t n = 0; n < table.size(); ++n) stats.push_back(RowStats::load(columns.data(), table.size(), n));
  return stats;
}

// Shifted and shuffled copies of one row. A faint token makes each more confident than the last, by less than float32
// can tell.
inline Table close_rows(int rows) {
  Table table(rows, random_rows(1, 1100)[0]);
  for (int n = 0; n < rows; ++n) {
    table[n][0] = 14;
    table[n][1] = std::log(static_cast<float>(rows - n)) - 6;
    for (float& x : table[n]) x += n;
    std::shuffle(table[n].begin(), table[n].end(), std::minstd_rand(n + 1));
  }
  return table;
}

inline void near_ties() {
  Table table = close_rows(8);
  compare(table, {}, 5);
  compare(table, {}, 2, 2);

  Rule rounded;
  rounded.round_to = static_cast<int>(Format::kBFloat16);
  compare(table, rounded, 2);

  table.push_back(table[0]);
  table.back()[5] = 30;  // Far ahead, so that only the threshold is in doubt.
  const std::vector<RowStats> stats = exact_stats(table);
  compare(table, {Rank::kProbability, Limit::kThreshold, std::exp((stats[3].logprob + stats[4].logprob) / 2)}, 1);
}

// The entropies are far apart, so that only their sum is in doubt.
inline void hairs_from_an_entropy_bound() {
  Table table = random_rows(6, 300);
  for (int n = 0; n < 6; ++n) table[n][0] = 14 - n;
  const std::vector<RowStats> stats = exact_stats(table);
  const double spent = stats[0].entropy + stats[1].entropy + stats[2].entropy;
  for (const double hair : {-1e-10, 1e-10}) compare(table, {Rank::kEntropy, Limit::kEntropyBound, spent + hair}, 1);
}

// A greedy draw needs no cutoffs, but this ranking of it does.
inline void filters_for_the_rule_alone() {
  SamplingParams params = greedy();
  params.top_k = {2};
  Table table(2, std::vector<float>(9000, 1.0f));
  table[0][0] = 3, table[0][1] = 2, table[1][0] = 6, table[1][1] = 4;
  const Logits logits(table, Format::kBFloat16);
  Rule rule;
  rule.scores = Scores::kFiltered;
  expect(results_of({logits.rows(), params, kKeys}, rule, {2, {1}}) == Integers{0, 0, kPassedOver, kRevealed},
         "outcome");
}

// Flags, a canvas, skipped and invalid rows, a counted id, filters, and a second read for the canvas's own scores.
inline void every_stage(int vocabulary) {
  Table table = random_rows(12, vocabulary);
  table[1].clear();
  table[2].back() = NAN;
  table[9] = table[10] = table[11];
  const bool flags[12] = {true, true, true, false, true, true, true, true, true, true, true, true};
  const Integers counts{4, 0, 2};
  SamplingParams params = greedy();
  params.exclude = {nullptr, 1, 0, 0};
  params.top_p = {0.9};
  Rule rule;
  rule.counted = 0;
  const Logits logits(table, Format::kBFloat16);
  Sheet sheet(12);
  sheet.tokens[8] = 1;
  const Draw draw{logits.rows(), params, kKeys, {Scores::kFiltered, sheet.canvas()}};
  const Integers results = results_of(draw, rule, {4, {0, counts.data(), 1}, flags});
  const Integers outcomes{1, 0, -1, 0, 0, 0, 0, 0, 0, 1, 1, 0};
  for (int n = 0; n < 12; ++n) {
    expect(results[12 + n] == outcomes[n], "outcome");
    expect(outcomes[n] == kRevealed ? sheet.tokens[n] == results[n] : sheet.order[n] == -1, "canvas");
  }
}

// Entropies are whole numbers, so many tie and every sum is exact. Token 0 goes last.
inline void ranking_of_given_draws(int sequences, int width) {
  const int size = sequences * width;
  std::minstd_rand random(width);
  Integers tokens(size);
  std::vector<double> table(RowStats::kCount * size);
  double* const entropies = table.data() + size;
  for (int n = 0; n < size; ++n) {
    tokens[n] = random() % 9;
    entropies[n] = 1 + random() % 5;
  }
  Draw draw;
  draw.rows.size = size;
  draw.tokens = tokens.data();
  draw.table = table.data();
  const Rule rule{Rank::kEntropy, Limit::kEntropyBound, 1.5 * width, Scores::kRaw, {nullptr, 1, 0, 0}};
  const Integers results = results_of(draw, rule, {width, {1}});

  for (int first = 0; first < size; first += width) {
    Integers order(width);
    std::iota(order.begin(), order.end(), first);
    const auto standing = [&](int64_t n) { return std::pair(tokens[n] == 0, entropies[n]); };
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return standing(a) < standing(b); });
    double spent = 0;
    for (const int64_t n : order) {
      expect(results[size + n] == (spent <= rule.value && tokens[n] != 0), "outcome");
      spent += entropies[n];
    }
  }
}

}  // namespace mdm::driver
