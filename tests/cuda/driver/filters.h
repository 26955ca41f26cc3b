// Float32 and float64 share the search for a cutoff, so its answer is compared with a sort on the host.
#pragma once

#include <functional>

#include "draws.h"

namespace mdm::driver {

// Top-k, and then top-p, at temperature 1.
inline double cutoff_by_sorting(std::vector<float> row, const SamplingParams& params) {
  std::sort(row.begin(), row.end(), std::greater<>());
  while (params.top_k.value && row.back() < row[params.top_k.value - 1]) row.pop_back();
  long double room = 0;
  for (const float x : row) room += params.top_p.value * std::exp(double{x} - row[0]);
  for (const float x : row) {
    room -= std::exp(double{x} - row[0]);
    if (room <= 0 && params.top_p.value < 1) return x;
  }
  return row.back();
}

// The tokens and scores must also be the same in every format.
inline void check_cutoffs(const Table& table, std::initializer_list<Format> formats, const SamplingParams& params,
                          int multiprocessors = 1) {
  const size_t size = table.size();
  std::vector<double> first_stats;
  for (const Format format : formats) {
    const Logits logits(table, format);
    Integers tokens(size);
    std::vector<double> stats(RowStats::kCount * size), cutoffs(size);
    Request request{Scores::kProcessed};
    request.cutoffs = cutoffs.data();
    run(Draw{logits.rows(), params, kKeys, request, tokens.data(), stats.data()}, 1 << 20, multiprocessors);
    for (size_t n = 0; n < size; ++n) expect(cutoffs[n] == cutoff_by_sorting(table[n], params), "cutoff");
    if (first_stats.empty()) first_stats = stats;
    // The log-probabilities and the entropies.
    for (size_t i = 0; i < 2 * size; ++i) expect(std::fabs(stats[i] - first_stats[i]) < 1e-5, "score");
  }
}

inline SamplingParams filters(int top_k, double top_p) { return {{1}, {top_k}, {top_p}}; }

inline void hairs_from_top_p() {
  const float high = 0.02f, low = -0.05f;
  Table table(1, std::vector<float>(2048, high));
  std::fill(table[0].begin() + 1024, table[0].end(), low);
  table[0][0] = 1;  // So that no other weight is a round number.
  const double above = std::exp(1.0) + 1023 * std::exp(double{high});
  const double edge = above / (above + 1024 * std::exp(double{low}));
  for (const double hair : {-1e-11, 1e-11}) check_cutoffs(table, {Format::kFloat32}, filters(0, edge + hair));
}

// Four tokens stand just above all the rest.
inline void crowd_below_the_cutoff() {
  Table table(5, std::vector<float>(1500, 1.0f));
  for (int n = 0; n < 5; ++n) {
    std::fill_n(table[n].begin(), 4, 1 + 0x1p-7f);
    table[n][0] += n * n * 0x1p-6f;
  }
  check_cutoffs(table, {Format::kBFloat16, Format::kFloat16, Format::kFloat32, Format::kFloat64}, filters(4, 1));
}

// As k grows, the first tile's survivors are none, its top, two from one lane, and three. The others' are as few.
inline void few_survivors_in_each_tile() {
  Table table(1, std::vector<float>(3 * 1024, 1.0f));
  float value = 7;
  for (const int token : {1024, 2048, 5, 261, 2100, 900, 1025}) table[0][token] = value -= 0.5f;
  for (int top_k = 2; top_k <= 7; ++top_k)
    check_cutoffs(table, {Format::kBFloat16, Format::kFloat64}, filters(top_k, 1));
}

// A flat row and a peaked one, with no ties. With several multiprocessors, blocks share each.
inline void rows_of_every_shape(int vocabulary, int multiprocessors) {
  std::minstd_rand random(1);
  Table table(2, std::vector<float>(vocabulary));
  for (float& x : table[0]) x = random() * 0x1p-30f;
  for (float& x : table[1]) x = -2 * std::log(random() * 0x1p-31f);
  for (const SamplingParams& params : {filters(2, 1), filters(0, 0.87), filters(300, 0.6)}) {
    check_cutoffs(table, {Format::kFloat32, Format::kFloat64}, params, multiprocessors);
  }
}

}  // namespace mdm::driver
