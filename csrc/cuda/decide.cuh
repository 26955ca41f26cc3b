// After the scan, one warp for each row picks the token and its scores. It reads the row's summaries, and again only
// the tiles that matter: the one that holds the token and, for scores, the one that holds the top.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/race.cuh"

namespace mdm::cuda {

constexpr int kDecideThreads = 128;
template <class Real>
constexpr int kDecideBlocks = sizeof(Real) == 4 ? 3 : 2;

// kCoarse says that the summaries' sums were taken in float32.
template <class Real, bool kCoarse>
class Decision {
 public:
  MDM_DEVICE Decision(const Draw& call, const Batch& batch, uint32_t i)
      : call_(call),
        n_(batch.first + i),
        row_(call, n_),
        summaries_(batch.summaries_of(i)),
        tiles_(batch.tiles),
        cutoff_(batch.cutoff_of<Real>(i)),
        weigher_{batch.temperature_of(call, i), call.params.weights} {}

  MDM_DEVICE Result decide() {
    find_top();
    if (!is_drawable(top_, call_.params)) return {};
    if (cutoff_ != cutoff_) return {kUndecided};
    const bool greedy = weigher_.temperature.greedy;
    const Scores scores = call_.request.scores;
    const bool scoring = scores == Scores::kRaw || scores_survivors(call_, weigher_.temperature);
    if (kCoarse && scoring && !scored_weigher().covers(top_)) return {kUndecided};

    int token = kNoToken;
    const bool draws = !greedy && !call_.request.take_argmax;
    if (draws) token = call_.params.gumbel ? race() : invert_cdf();
    if (token == kUndecided || (draws && !scoring)) return {token};
    TopTile tile(row_, top_tile_);
    const int argmax = find(tile, top_);
    if (!draws) token = argmax;
    if (scores == Scores::kNone) return {token};
    const Measures measures = scoring ? measure(tile, argmax, token) : Measures::of_point(token, top_, call_.given(n_));
    if (call_.request.cutoffs && lane() == 0) call_.request.cutoffs[n_] = cutoff_;
    return {token, measures.stats()};
  }

 private:
  using TopTile = std::conditional_t<kCoarse, HeldTile<Real>, LazyTile<double>>;

  // Summaries for each lane at a time. With four, one round of loads serves a vocabulary of 131,072.
  static constexpr int kReach = sizeof(Real) == 4 ? 4 : 1;

  // Made at each use: held throughout, it would spill on sm_80.
  MDM_DEVICE Weigher<Real> scored_weigher() const { return {scored_temperature(call_, weigher_.temperature), false}; }

  MDM_DEVICE void find_top() {
    Real own = -kInfinity;
    int own_tile = 0;
#pragma unroll 4
    for (int t = lane(); t < tiles_; t += kLanes) {
      const Real top = static_cast<Real>(summaries_[t].top);
      if (top > own) own = top, own_tile = t;
    }
    top_ = team_max(own);
    top_tile_ = team_min(own == top_ ? own_tile : kNoToken);
  }

  // The masses of this lane's tiles, from `first` on, in the frame of the row.
  template <class Frame>
  MDM_DEVICE void masses(int first, Frame frame, double (&result)[kReach]) const {
#pragma unroll
    for (int k = 0; k < kReach; ++k) {
      const Summary& summary = summaries_[min(first + k, tiles_ - 1)];
      const bool empty = first + k >= tiles_ || summary.key == 0;
      result[k] = empty ? 0 : summary.key * weigher_.rescale(weigher_.frame(summary.top), frame);
    }
  }

  MDM_DEVICE int invert_cdf() const {
    if (kCoarse && !weigher_.covers(top_)) return kUndecided;
    const auto frame = weigher_.frame(top_);
    double mass[kReach], total = 0;
    for (int base = 0; base < tiles_; base += kLanes * kReach) {
      masses(base + lane() * kReach, frame, mass);
#pragma unroll
      for (int k = 0; k < kReach; ++k) total += mass[k];
    }
    total = team_sum(total);
    if (kCoarse && !(total < kInfinity)) return kUndecided;  // Weights can overflow a float32 sum.
    const double u = call_.uniform(n_);
    const double target = u * total;

    Crossing among_tiles;
    for (int base = 0; base < tiles_ && !among_tiles.found; base += kLanes * kReach) {
      masses(base + lane() * kReach, frame, mass);
      among_tiles.advance(mass, base + lane() * kReach, target);
    }

    Tile<Real> tile(row_, among_tiles.index);
    const Real own_top = sizeof(Real) == 4 ? lane_top(tile) : top_;
    tile.drop_below(cutoff_, nothing(call_.params));
    Crossing among_tokens;
    among_tokens.passed = among_tiles.before;
    tile.for_each_group([&](const Real(&x)[kGroup], int first) {
      if (among_tokens.found) return;
      double weights[kGroup];
      weigher_.weigh(x, own_top, top_, weights);
      among_tokens.advance(weights, first, target);
    });
    if (!kCoarse) return among_tokens.index;

    // An error in the mass before the tile moves an edge and the target the same way, so only 1 - u of it counts.
    const double before = among_tiles.before, inside = among_tiles.weight, after = total - before - inside;
    const double error = kSumError * ((1 - u) * before + u * after + (1 + u) * inside);  // Fault site: edge_error
    const double margin = error + kErrorFloor * total;
    const bool certain =
        target - among_tokens.before > margin && among_tokens.before + among_tokens.weight - target > margin;
    return certain ? among_tokens.index : kUndecided;
  }

  MDM_DEVICE int race() const {
    const Weigher<double> fine{weigher_.temperature, weigher_.weights};
    const Noise noise(call_.params, call_.row_keys(n_));
    const double base = fine.level(top_);
    const auto bound = [&](int t) -> double {
      if (t >= tiles_ || summaries_[t].key == -kInfinity) return -kInfinity;
      return summaries_[t].key * kLn2 + fine.log_ratio(fine.level(summaries_[t].top), base);
    };
    double highest = -kInfinity;
    int favourite = 0;
    for (int t = lane(); t < tiles_; t += kLanes) {
      const double own = bound(t);
      if (own > highest) highest = own, favourite = t;
    }
    favourite = team_min(highest == team_max(highest) ? favourite : kNoToken);

    // The favourite goes first, in a round of its own. Its best score nearly always rules out every other tile.
    Leader leader;
    for (int start = -kLanes; start < tiles_; start += kLanes) {
      const int t = start < 0 ? favourite : start + lane();
      const double own = (start < 0 ? lane() == 0 : t != favourite) ? bound(t) : -kInfinity;
      for (unsigned left = kAllLanes; (left &= __ballot_sync(kAllLanes, own >= leader.score)); left &= left - 1) {
        LazyTile<Real> tile(row_, __shfl_sync(kAllLanes, t, lowest_bit(left)));
        tile.drop_below(cutoff_, nothing(call_.params));
        tile.for_each_group([&](const double (&x)[kGroup], int first) {
          double log_weights[kGroup];
          fine.log_ratios(x, base, log_weights);
          leader.race(log_weights, first, noise);
        });
      }
    }
    return leader.token;
  }

  // `tile` holds the top. Summing it again without that token gives the rest of the mass to full relative accuracy.
  MDM_DEVICE Measures measure(TopTile& tile, int argmax, int token) const {
    const Weigher<Real> scored = scored_weigher();
    const Real cutoff = call_.request.scores == Scores::kRaw ? -kInfinity : cutoff_;
    tile.drop_below(cutoff, -kInfinity);
    tile.drop_token(argmax, -kInfinity);
    const Real own_top = lane_top(tile), runner_up = team_max(own_top);
    const Sums others = runner_up > -kInfinity ? scored.template sums<true>(tile, own_top, runner_up) : Sums{0, 0};

    Sums rest{0, 0};
    Real second = -kInfinity;
    for (int t = lane(); t < tiles_; t += kLanes) {
      const Real top = t == top_tile_ ? runner_up : static_cast<Real>(summaries_[t].top);
      const Sums sums = t == top_tile_ ? others : summaries_[t].scored;
      if (sums.mass == 0) continue;
      const double shift = scored.log_rescale(scored.frame(top), top_), factor = exp(shift);
      second = top > second ? top : second;
      if (factor == 0) continue;
      rest.mass += factor * sums.mass;
      rest.spread += factor * (sums.spread + shift * sums.mass);
    }
    const Weigher<double> fine{scored.temperature, false};
    Measures measures = {argmax, top_ / fine.temperature.value};
    measures.rest = team_sum(rest.mass);
    measures.moment = team_sum(rest.spread);
    measures.second_gap = fine.log_ratio(team_max(second), top_);
    measures.token_gap = fine.log_ratio(row_.value<Real>(token), top_);
    if (const int given = call_.given(n_); given >= 0) {
      const double logit = row_.is_banned(given) ? -kInfinity : row_.value<Real>(given);
      measures.given_gap = logit < cutoff ? -kInfinity : fine.log_ratio(logit, top_);
    }
    return measures;
  }

  const Draw& call_;
  const int64_t n_;
  const Row row_;
  const Summary* const summaries_;
  const int tiles_;
  const Real cutoff_;
  const Weigher<Real> weigher_;
  Real top_;
  int top_tile_;
};

template <class Real>
__global__ void __launch_bounds__(kDecideThreads, kDecideBlocks<Real>)
    decide_kernel(const Draw call, const Batch batch) {
  for_each_live(
      batch.rows, warp_in_grid(), warps_in_grid(),
      [&](uint32_t i) {
        const bool wanted = batch.wants(call, i);
        if (!wanted) Result{}.write(call, batch.first + i);
        if (wanted && batch.exact) batch.list_for_redo(i, 0);
        return wanted && !batch.exact;
      },
      [&](uint32_t i) {
        const Result result = Decision<Real, true>(call, batch, i).decide();
        if (lane() != 0) return;
        const bool is_final = result.token != kUndecided;  // Fault site: is_final
        if (is_final) {
          result.write(call, batch.first + i);
        } else {
          batch.list_for_redo(i, 0);
        }
      });
}

}  // namespace mdm::cuda
