// Runs every kernel, with no Python, for the sanitizers. Each buffer has its exact size and each row lies alone between
// poisoned bytes. Tokens are compared with those of the same values as float64, which never meet the float32 code.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "cuda/call.h"

namespace {

using namespace mdm;
using namespace mdm::cuda;

constexpr Queue kQueue{0, nullptr, 1};
constexpr Stream kStream{7, nullptr, INT32_MAX, 0, nullptr};
constexpr Law kPlain{false, false, 1.0, nullptr, {}, 0, 1.0, 0.0, false, false, false, 0.0, 0};

using Table = std::vector<std::vector<float>>;  // An empty row is skipped.

// Values from 1/8 to 8 with few enough bits for every format.
Table random_rows(int rows, int vocabulary) {
  std::minstd_rand random(vocabulary);
  Table table(rows, std::vector<float>(vocabulary));
  for (auto& row : table) {
    for (float& x : row) x = (1 + random() % 64) / 8.0f;
  }
  return table;
}

void store(char* address, Format format, float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint16_t narrow = format == Format::kBFloat16 ? bits >> 16 : (bits >> 13) - (112 << 10);
  if (format == Format::kFloat64) return void(*reinterpret_cast<double*>(address) = value);
  if (format == Format::kFloat32) return void(*reinterpret_cast<float*>(address) = value);
  *reinterpret_cast<uint16_t*>(address) = narrow;
}

struct Case {
  Law law = kPlain;
  Scores scores = Scores::kNone;
  int token_stride = 1;
  int batch = 5;  // The rows that the workspace has room for.
  std::vector<double> uniforms;
};

// Row n starts n elements off alignment.
std::vector<int64_t> tokens_of(const Table& table, Format format, const Case& setup) {
  const int size = table.size(), vocabulary = table[0].size(), bytes = element_bytes(format);
  const int extent = (vocabulary - 1) * setup.token_stride + 1, pitch = (extent + 47) / 16 * 16;
  std::vector<char> values(size * pitch * bytes);
  std::vector<int64_t> index(size, -1), tokens(size);
  ASAN_POISON_MEMORY_REGION(values.data(), values.size());
  for (int n = 0; n < size; ++n) {
    if (table[n].empty()) continue;
    index[n] = n * pitch + n % 8;
    char* const row = values.data() + index[n] * bytes;
    ASAN_UNPOISON_MEMORY_REGION(row, extent * bytes);
    for (int token = 0; token < vocabulary; ++token) {
      store(row + token * setup.token_stride * bytes, format, table[n][token]);
    }
  }
  std::vector<double> scores(setup.scores == Scores::kNone ? 0 : 3 * size);
  std::vector<char> workspace(setup.batch * workspace_per_row(vocabulary));
  const Rows rows{values.data(), format, vocabulary, size, index.data(), 1, setup.token_stride};
  const Draw call{rows,          setup.law,     kStream, setup.uniforms.data(), setup.scores, false,
                  tokens.data(), scores.data(), nullptr};
  draw(kQueue, call, workspace.data(), workspace.size());
  ASAN_UNPOISON_MEMORY_REGION(values.data(), values.size());
  return tokens;
}

void compare(const Table& table, std::initializer_list<Format> formats, const Case& setup) {
  const auto expected = tokens_of(table, Format::kFloat64, setup);
  for (const Format format : formats) {
    if (tokens_of(table, format, setup) != expected) std::puts("wrong token"), std::exit(1);
  }
}

void every_option(int vocabulary) {
  Table table = random_rows(7, vocabulary);
  table[1].clear();
  table[2].back() = NAN;
  const std::vector<int32_t> excluded{0, 2, vocabulary - 1};
  const std::vector<double> temperatures{1, 1, 1, 0, 0.5, 1e-30, 3};
  std::vector<Case> cases(6);
  cases[1].law.gumbel = true, cases[1].law.excluded = {excluded.data(), 3, 0, vocabulary - 1};
  cases[2].scores = Scores::kRaw, cases[2].law.temperatures = temperatures.data(), cases[2].token_stride = 2;
  cases[3].scores = Scores::kProcessed, cases[3].law.gumbel = true, cases[3].law.top_k = 4, cases[3].law.min_p = 0.1;
  cases[4].law.top_p = 0.83, cases[4].law.temperatures = temperatures.data();
  cases[5].law.weights = true, cases[5].law.gumbel = true, cases[5].law.noise_floor = 0.1;
  for (const Case& setup : cases) compare(table, {Format::kBFloat16, Format::kFloat32}, setup);
  table[2].clear();
  compare(table, {Format::kFloat16}, {});
}

// The emulated exp2 errs upwards on one half of these rows and downwards on the other, which moves the edge between
// the halves by about 1e-7.
void hairs_from_an_edge() {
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
    filtered.law.top_p = top_p, filtered.uniforms = {0.999, 0.999};
    compare(table, {Format::kFloat32}, filtered);
  }
}

// Four tokens stand just above all the rest. Float64 shares the search, so here the answer is checked without it.
void crowd_below_the_cutoff() {
  Table table(5, std::vector<float>(1500, 1.0f));
  for (int n = 0; n < 5; ++n) {
    std::fill_n(table[n].begin(), 4, 1 + 0x1p-7f);
    table[n][0] += n * n * 0x1p-6f;
  }
  Case top_four;
  top_four.law.top_k = 4;
  for (const Format format : {Format::kBFloat16, Format::kFloat16, Format::kFloat32, Format::kFloat64}) {
    for (const int64_t token : tokens_of(table, format, top_four)) {
      if (token < 0 || token >= 4) std::puts("wrong token"), std::exit(1);
    }
  }
}

// More rows to redo than the grid has warps.
void many_redos() {
  Case all_undecided;
  all_undecided.batch = 20, all_undecided.uniforms.resize(20);
  compare(random_rows(20, 300), {Format::kFloat32}, all_undecided);
}

// In a flat row, a token with a lead of 0 wins. These rows hold a few such tokens.
void leads_of_zero() {
  Case race;
  race.law.gumbel = true;
  compare(Table(12, std::vector<float>(16000, 1.0f)), {Format::kBFloat16}, race);
}

void fused_step(int batch, int length, int width) {
  constexpr int kVocabulary = 9;
  std::vector<int64_t> x(batch * length), copy(x.size()), counts(batch, width);
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % 3 ? kVocabulary : 0;
  counts[0] = -1;
  std::vector<int64_t> positions(batch * width), ids(positions), starts(positions), tokens(positions);
  std::vector<int32_t> scratch(batch * (length + width));
  choose(kQueue, {x.data(), batch, length, width, kVocabulary, counts.data(), kStream, scratch.data(), positions.data(),
                  copy.data(), ids.data(), starts.data(), length * kVocabulary, kVocabulary});
  const std::vector<float> logits(x.size() * kVocabulary);
  const Rows rows{
      reinterpret_cast<const char*>(logits.data()), Format::kFloat32, kVocabulary, batch * width, starts.data(), 1, 1};
  const Stream stream{7, nullptr, INT32_MAX, 0, ids.data()};
  draw(kQueue, {rows, kPlain, stream, nullptr, Scores::kNone, false, tokens.data(), nullptr, copy.data()}, nullptr, 0);
  std::vector<int64_t> words(4 * ids.size());
  random_words(kQueue, stream, kChoice, ids.data(), ids.size(), words.data());
}

}  // namespace

int main() {
  hairs_from_an_edge();
  crowd_below_the_cutoff();
  many_redos();
  fused_step(3, 70, 50);
  for (const int vocabulary : {3071, 5, 250}) every_option(vocabulary);
  leads_of_zero();
  fused_step(3, 1100, 2);
  std::puts("finished");
}
