// Runs every kernel, with no Python, for the sanitizers.
#include <memory>

#include "draws.h"
#include "filters.h"
#include "selections.h"

namespace mdm::driver {
namespace {

constexpr int64_t kMask = 9;

Integers partly_masked(int size) {
  Integers x(size);
  for (int place = 0; place < size; ++place) x[place] = place % 3 ? kMask : 0;
  return x;
}

void first_hitting(int batch, int length, int width) {
  Integers x = partly_masked(batch * length), counts(batch, width), places(batch * width), tokens(places);
  counts[0] = -1;
  run(Choice{x.data(), kMask, {0, counts.data(), 1}, width, batch, length, kKeys, places.data()});
  const std::vector<float> logits(x.size() * kMask);
  const char* const values = reinterpret_cast<const char*>(logits.data());
  const Rows rows{values, Format::kFloat32, kMask, {1, kMask}, 1, batch * width, places.data()};
  run(Draw{rows, {}, kKeys, {Scores::kNone, {x.data(), kMask}}, tokens.data()});
  for (const int64_t place : places) expect(place < 0 || (place % 3 && x[place] < kMask), "place");

  Integers words(4 * x.size());
  run(RandomWords{kKeys, kChoice, x.data(), batch * length, words.data()});
}

void flip_coins(int batch, int length) {
  const Integers before = partly_masked(batch * length);
  Integers x = before, places(x.size());
  const std::vector<double> rate_t(batch, 0.6), rate_s(batch, 0.3);
  const auto given = std::make_unique<bool[]>(x.size());
  std::fill_n(given.get(), length, true);
  run(CoinFlips{x.data(), kMask, rate_t.data(), rate_s.data(), Remask::kCap, 0.4, given.get(), batch, length, kKeys,
                places.data()});
  for (int place = 0; place < batch * length; ++place) {
    expect(places[place] == -1 || (places[place] == place && before[place] == kMask), "place");
    expect(x[place] == before[place] || (x[place] == kMask && !given[place]), "token");
  }
  expect(x != before, "token");
}

}  // namespace
}  // namespace mdm::driver

// A planted fault ends the run, so the quick checks go first.
int main() {
  using namespace mdm::driver;
  first_hitting(3, 70, 50);
  blocks_share_a_redo();
  ranking_of_given_draws(9, 70);
  for (const int vocabulary : {5, 6145}) every_weight(vocabulary);
  draws_by_class();
  hairs_from_an_edge();
  hairs_from_top_p();
  crowd_below_the_cutoff();
  few_survivors_in_each_tile();
  for (const int vocabulary : {5, 1100}) fused_rows(vocabulary, mdm::Format::kFloat64);
  fused_rows(1100, mdm::Format::kFloat32);
  rows_of_every_shape(2100, 1);
  many_redos();
  near_ties();
  filters_for_the_rule_alone();
  hairs_from_an_entropy_bound();
  for (const int vocabulary : {5, 250, 1100, 2047}) allowed_tokens(vocabulary);
  for (const int vocabulary : {5, 250, 3071}) {
    options_for_each_row(vocabulary);
    every_option(vocabulary);
    every_stage(vocabulary);
  }
  rows_of_every_shape(17 * 1024, 4);
  leads_of_zero();
  flip_coins(3, 700);
  first_hitting(3, 1100, 2);
  ranking_of_given_draws(2, 1100);
  ranking_of_given_draws(1, 4097);
  std::puts("finished");
}
