// Finds the value below which the filters drop a row's tokens, with no sort.
//
// The first scan's summaries give the row's top and mass, and a floor that the cutoff is unlikely to lie below. A block
// counts or weighs the tokens above that floor in a histogram, reading only the tiles that hold several. It repeats
// that within the bin where the sum from the top crosses the target, until that bin holds one value.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/histogram.cuh"

namespace mdm::cuda {

// Where rows are few, several blocks share the first histogram of each, and the last to finish goes on alone.
template <class Real>
struct Slice {
  int number, count;
  Bin<Real>* pool;  // The row's own: [count, kBins].
};

// Every thread of the block must make each call, and gets the same result.
template <class Real>
class CutoffSearch {
 public:
  MDM_DEVICE CutoffSearch(const Draw& call, const Batch& batch, uint32_t i, Histogram<Real>& histogram,
                          const Slice<Real>& slice)
      : params_(call.params),
        own_(call.row_params(batch.first + i)),
        needed_(own_.filtered() && (own_.temperature != 0 || call.request.scores == Scores::kFiltered)),
        has_masses_(!batch.exact),
        row_(call, batch.first + i),
        summaries_(batch.summaries_of(i)),
        runners_up_(batch.runners_up_of(i)),
        tiles_(batch.tiles),
        weigher_{batch.temperature_of(call, i), call.params.weights},
        arrivals_(batch.arrivals + i),
        histogram_(histogram),
        slice_(slice) {}

  // The cutoff, or NaN if float32 cannot be sure of it. It means nothing unless the block `has_result`.
  MDM_DEVICE double find() {
    if (!needed_) return -kInfinity;
    find_tops();
    if (!is_drawable(top_, params_)) return -kInfinity;
    if (own_.top_p < 1 && kCoarse && !weigher_.covers(top_)) return NAN;

    const Real lowest = stepped<Real>(nothing(params_), 1);
    Real kept = lowest;
    // A loop, so that top-k and both tries of top-p share one copy of the search.
#pragma unroll 1
    for (int stage = own_.top_k > 0 ? kTopK : kScannedTopP; stage == kTopK || own_.top_p < 1; ++stage) {
      const Real least = params_.top_p_first ? lowest : kept;
      if (stage == kScannedTopP && least > lowest) continue;
      const Goal goal = stage == kTopK ? Goal{0, own_.top_k - 0.5, least_known_} : top_p_goal(stage, least);
      if (!(goal.target >= 0)) {
        if (stage == kWeighedTopP) return NAN;
        continue;
      }
      const CrossedBin<Real> crossed = search(goal, least);
      if (retired_) return NAN;
      if (stage == kTopK) {
        if (crossed.found) kept = crossed.least;
      } else if (is_certain(stage, goal, crossed)) {
        const bool drops = params_.drop_crossing && crossed.least < top_;
        if (crossed.found) kept = fmax(kept, stepped(crossed.least, drops));
        break;
      } else if (stage == kWeighedTopP) {
        return NAN;
      }
    }
    if (own_.min_p == 0) return kept;
    return fmax(double{kept}, min_p_cutoff(top_, own_.min_p, weigher_.temperature.value, params_.weights));
  }

  // True in one of a row's blocks.
  MDM_DEVICE bool has_result() const { return !retired_ && slice_.number == 0; }

 private:
  static constexpr bool kCoarse = sizeof(Real) == 4;
  // Top-p first takes the row's mass from the scan. If that leaves it unsure, it weighs the row itself: errors above
  // the cutoff are then also in the total, and mostly cancel.
  static constexpr int kTopK = 0, kScannedTopP = 1, kWeighedTopP = 2;

  struct Goal {
    double scale;   // A token's amount is its weight times this power of two. With 0, each token counts as 1.
    double target;  // NaN if there is no goal.
    Real floor;     // A guess. Below it the search is slower, and still right.
  };

  MDM_DEVICE Real top_of(int tile) const { return static_cast<Real>(summaries_[tile].top); }
  MDM_DEVICE Real runner_up_of(int tile) const { return static_cast<Real>(runners_up_[tile]); }

  MDM_DEVICE void find_tops() {
    Real most = -kInfinity, least = kInfinity;
#pragma unroll 4
    for (int tile = lane(); tile < tiles_; tile += kLanes) {
      const Real top = top_of(tile), runner_up = runner_up_of(tile);
      const Real lower = runner_up > nothing(params_) ? runner_up : top;
      most = fmax(most, top);
      if (lower > nothing(params_)) least = fmin(least, lower);
    }
    top_ = team_max(most);
    least_known_ = -team_max(-least);
  }

  // 0 if the scan took none.
  MDM_DEVICE double scanned_mass() const {
    if (!has_masses_ || !weigher_.covers(top_)) return 0;
    double mass = 0;
    for (int tile = lane(); tile < tiles_; tile += kLanes) {
      const double own = summaries_[tile].key;
      if (own != 0) mass += own * weigher_.rescale(weigher_.frame(top_of(tile)), weigher_.frame(top_));
    }
    return team_sum(mass);
  }

  // Goes through this warp's share of the values from `least` up. Where a tile has one, a lane calls take(value). Where
  // it has several, the warp calls read(index).
  template <class Take, class Read>
  MDM_DEVICE void for_each_tile(Real least, int slice, int slices, Take take, Read read) const {
    const auto has_several = [&](int index) {
      const bool several = runner_up_of(index) >= least;  // Fault site: has_several
      return several;
    };
    const int worker = warp_in_block() * slices + slice, workers = warps_in_block() * slices;
    for_each_live(tiles_, worker, workers, has_several, [&](int index) { row_.prefetch_tile<Real>(index * kTile); });
    for (int index = worker + lane() * workers; index < tiles_; index += kLanes * workers) {
      const bool has_any = top_of(index) >= least;  // Fault site: has_any
      if (has_any && !has_several(index)) take(top_of(index));
    }
    for_each_live(tiles_, worker, workers, has_several, read);
  }

  MDM_DEVICE double mass_from(Real least) const {
    const auto frame = weigher_.frame(top_);
    double mass = 0;
    const auto add_top = [&](Real top) { mass += weigher_.weight(top, frame); };
    for_each_tile(least, 0, 1, add_top, [&](int index) {
      Tile<Real> tile(row_, index);
      tile.drop_below(least, nothing(params_));
      tile.for_each_group([&](const Real(&x)[kGroup], int) {
        double weights[kGroup];
        weigher_.weigh_each(x, frame, weights);
#pragma unroll
        for (int k = 0; k < kGroup; ++k) mass += weights[k];
      });
    });
    return block_scan(mass, Sum{}).total;
  }

  // For the tokens from `least` up.
  MDM_DEVICE Goal top_p_goal(int stage, Real least) {
    const double mass = stage == kScannedTopP ? scanned_mass() : mass_from(least);
    if (!(mass > 0 && mass < kInfinity)) return {0, NAN};
    const int exponent = static_cast<int>(bit_cast<uint64_t>(mass) >> 52) - 1023;
    const double scale = bit_cast<double>(static_cast<uint64_t>(62 - exponent + 1023) << 52);
    total_ = mass * scale;
    // To keep the token that reaches the target is to look for the one that exceeds the float just below it.
    const double target = own_.top_p * total_ * (params_.drop_crossing ? 1 : 1 - 0x1p-53);

    // Tokens that each weigh under 1 / V of what top-p drops are all dropped. Few rows have their cutoff near that.
    const float dropped = static_cast<float>((1 - own_.top_p) * mass / weigher_.weight(top_, weigher_.frame(top_)));
    const float bits = fminf(approximate_log2_of_any(3 * dropped / row_.vocabulary()), 0);
    const Real reach = bits * static_cast<Real>(weigher_.temperature.value);
    const Real floor = params_.weights ? top_ * approximate_exp2(reach) : top_ + reach * static_cast<Real>(kLn2);
    return {scale, target, static_cast<Real>(fmin(floor, top_))};
  }

  MDM_DEVICE bool is_certain(int stage, const Goal& goal, const CrossedBin<Real>& crossed) const {
    if (stage == kWeighedTopP && !kCoarse) return true;
    const double p = own_.top_p;
    const auto margin = [&](double above) {
      const double scanned = kWeightError * above + kSumError * p * total_;            // Fault site: scanned_error
      const double weighed = kWeightError * ((1 - p) * above + p * (total_ - above));  // Fault site: top_p_error
      return (stage == kScannedTopP ? scanned : weighed) + kErrorFloor * total_;
    };
    const double before = crossed.before, through = crossed.before + crossed.amount;
    const bool reached = crossed.least == top_ || goal.target - before > margin(before);
    return crossed.found && reached && through - goal.target > margin(through);
  }

  MDM_DEVICE void add(const Goal& goal, const Range<Real>& range, Real x) const {
    if (!range.contains(x)) return;
    const uint64_t amount = goal.scale ? __double2ull_rn(weigher_.weight(x, weigher_.frame(top_)) * goal.scale) : 1;
    histogram_.add(range.bin(x), x, amount);
  }

  // Few of a tile's tokens are in range. Each lane notes which of its own are, and they queue up until there is one
  // for every lane to weigh.
  MDM_DEVICE void add_tokens(const Goal& goal, const Range<Real>& range) const {
    WarpQueue queue(unreserved_shared<Real>() + Histogram<Real>::shared_bytes());
    const auto add_token = [&](int token) { add(goal, range, row_.value<Real>(token)); };
    const auto add_top = [&](Real top) { add(goal, range, top); };
    for_each_tile(range.least, slice_.number, slice_.count, add_top, [&](int index) {
      unsigned hits = 0, group_bit = 1;
      HeldTile<Real>(row_, index).for_each_group([&](const Real(&x)[kGroup], int) {
#pragma unroll
        for (int k = 0; k < kGroup; ++k) {
          if (range.contains(x[k])) hits |= group_bit << k;
        }
        group_bit <<= kGroup;
      });
      for (const int first = index * kTile + lane() * kGroup; __any_sync(kAllLanes, hits); hits &= hits - 1) {
        const unsigned bit = lowest_bit(hits) & 31;
        queue.push(hits, first + bit / kGroup * kStripe + bit % kGroup);
        if (queue.size() >= kLanes) queue.pop(add_token);
      }
    });
    queue.pop(add_token);
  }

  // The one value, from `least` up, at which the sum from the top crosses the target.
  MDM_DEVICE CrossedBin<Real> search(const Goal& goal, Real least) {
    // Each tile's top two are tokens, so where they alone cross the target, the row has crossed it.
    Range<Real> range = Range<Real>::of(fmax(goal.floor, least), top_);
    for (int known = threadIdx.x; known < 2 * tiles_; known += blockDim.x) {
      add(goal, range, known % 2 ? runner_up_of(known / 2) : top_of(known / 2));
    }
    histogram_.finish();
    CrossedBin<Real> crossed = histogram_.cross(0, goal.target);
    if (crossed.found) range = Range<Real>::of(crossed.least, top_);

    for (uint64_t above = 0;; above = crossed.before) {
      add_tokens(goal, range);
      histogram_.finish();
      if (slice_.count > 1) retired_ = !histogram_.merge(slice_.pool, slice_.number, slice_.count, arrivals_);
      if (retired_) return {};
      slice_ = {0, 1};
      crossed = histogram_.cross(above, goal.target);
      const bool is_one_value = crossed.least == crossed.most;  // Fault site: one_value
      if (crossed.found ? is_one_value : range.least == least) return crossed;
      range = crossed.found ? Range<Real>::of(crossed.least, crossed.most)
                            : Range<Real>::of(least, stepped(range.least, -1), 2 * (top_ - range.least));
    }
  }

  const SamplingParams& params_;
  const RowParams own_;
  const bool needed_, has_masses_;
  const Row row_;
  const Summary* const summaries_;
  const double* const runners_up_;
  const int tiles_;
  const Weigher<Real> weigher_;
  uint32_t* const arrivals_;
  Histogram<Real>& histogram_;
  Slice<Real> slice_;
  bool retired_ = false;  // Another of the row's blocks has gone on with the search.
  Real top_;
  Real least_known_;  // Among the tiles' tops and runners-up.
  double total_;      // The amount of all the tokens that top-p chooses from.
};

}  // namespace mdm::cuda
