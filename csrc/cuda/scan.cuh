// Summarises the tiles of a row, with one warp for each tile. Tiles are independent, so a few rows fill the GPU as well
// as many do.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/launch.cuh"
#include "cuda/race.cuh"

namespace mdm::cuda {

enum class Pass {
  kFirst,     // Over every tile, with no filter.
  kFiltered,  // Over the tiles that hold a token from the cutoff up. The first pass's raw scores stay.
  kExact,     // All of it again, in float64.
};

// kGumbel and kScored say what the call may ask for: leaving one out frees its registers. A first pass has kGumbel only
// if it races.
template <class Real, Pass kPass, bool kGumbel = true, bool kScored = true>
class Scanner {
 public:
  MDM_DEVICE Scanner(const Draw& call, const Batch& batch, uint32_t i, Real cutoff)
      : params_(call.params),
        row_(call, batch.first + i),
        drawn_{batch.temperature_of(call, i), !kFused && params_.weights},
        scored_{scored_temperature(call, drawn_.temperature), false},
        noise_(params_, call.row_keys(batch.first + i)),
        summaries_(batch.summaries_of(i)),
        runners_up_(batch.runners_up_of(i)),
        cutoff_(cutoff),
        surveys_(batch.cutoffs),
        filtered_(kPass != Pass::kFirst && batch.cutoffs),
        knows_tops_(kPass == Pass::kExact && batch.has_tops),
        draws_(!drawn_.temperature.greedy && !call.request.take_argmax),
        gumbel_(kGumbel && (kPass == Pass::kFirst || params_.gumbel)),
        raw_(kScored && kPass != Pass::kFiltered && call.request.scores == Scores::kRaw),
        processed_(kScored && scores_survivors(call, drawn_.temperature)) {}

  MDM_DEVICE const Row& row() const { return row_; }
  MDM_DEVICE bool depends_on_cutoff() const { return draws_ || processed_; }

  MDM_DEVICE void scan(int index) const {
    AnyTile tile(row_, index);
    // Float64 has no use for the lane's own.
    const Real own_top = knows_tops_ ? static_cast<Real>(summaries_[index].top) : lane_top(tile);
    const Real top = team_max(own_top);
    if constexpr (kMaySurvey) {
      if (surveys_) {
        const Real runner_up = find_runner_up(tile, own_top, top);
        if (lane() == 0) runners_up_[index] = runner_up;
      }
    }
    double key = no_key();
    Sums scored{0, 0};
    if (is_drawable(top, params_)) {
      const bool survives = !filtered_ || top >= cutoff_;
      const bool drawing = survives && draws_;
      if (survives && filtered_ && !raw_) tile.drop_below(cutoff_, nothing(params_));
      if (raw_ || (survives && processed_)) scored = scored_.template sums<true>(tile, own_top, top);
      if (drawing && filtered_ && raw_) tile.drop_below(cutoff_, nothing(params_));
      if (drawing && gumbel_) {
        key = race_bound(tile, row_, noise_, drawn_, top);
      } else if (drawing) {
        const bool scores_what_it_draws = processed_ || (raw_ && !filtered_ && drawn_.temperature.value == 1);
        key = scores_what_it_draws ? scored.mass : drawn_.template sums<false>(tile, own_top, top).mass;
      }
    }
    if (lane() != 0) return;
    if (kPass == Pass::kFiltered || knows_tops_) {
      update(index, key, scored);
    } else {
      summaries_[index] = {top, key, scored};
    }
  }

  // Called by one lane, in place of `scan`. If nothing of the tile survives, or only its top, it updates the summary
  // and returns true. A race needs the top's token too, and so the tile.
  MDM_DEVICE bool update_without_reading(int index) const {
    const Real top = static_cast<Real>(summaries_[index].top);
    const bool dropped = top < cutoff_;  // Fault site: tile_dropped
    if (dropped) {
      update(index, no_key(), {0, 0});
      return true;
    }
    const bool top_is_alone = static_cast<Real>(runners_up_[index]) < cutoff_;  // Fault site: top_is_alone
    if (!top_is_alone || (draws_ && gumbel_)) return false;
    const Sums sums = drawn_.sums_of_top(top);
    update(index, draws_ ? sums.mass : no_key(), sums);
    return true;
  }

 private:
  // Float64 values and float32 weights. A fused row never holds weights.
  static constexpr bool kFused = sizeof(Real) == 8 && kPass != Pass::kExact;
  // A survey is the first pass of a filtered draw.
  static constexpr bool kMaySurvey = kPass == Pass::kFirst && !kGumbel;
  using AnyTile = std::conditional_t<kPass == Pass::kExact, LazyTile<double>, HeldTile<Real>>;

  MDM_DEVICE double no_key() const { return gumbel_ ? -kInfinity : 0.0f; }

  MDM_DEVICE void update(int index, double key, const Sums& scored) const {
    summaries_[index].key = key;
    if (raw_ || processed_) summaries_[index].scored = scored;
  }

  const SamplingParams& params_;
  const Row row_;
  const Weigher<Real> drawn_, scored_;
  const Noise noise_;
  Summary* const summaries_;
  double* const runners_up_;
  const Real cutoff_;
  const bool surveys_, filtered_, knows_tops_, draws_, gumbel_, raw_, processed_;
};

constexpr int kScanThreads = 128;
// Blocks on each multiprocessor, which caps the registers. The race needs more of them, for Philox's round keys, and so
// do float64's scores.
template <class Real, bool kGumbel, bool kScored>
constexpr int kScanBlocks = sizeof(Real) == 8 ? (kGumbel || kScored ? 2 : 3)
                            : kGumbel         ? 4
                                              : 5;

// The one pass over all of the logits.
template <class Real, bool kGumbel, bool kScored>
__global__ void __launch_bounds__(kScanThreads, kScanBlocks<Real, kGumbel, kScored>)
    scan_kernel(const Draw call, const Batch batch) {
  for_each_item(batch.counters, [&](int64_t k) { batch.redo.counts[k] = 0; });
  const uint32_t spans = (batch.tiles + batch.span - 1) / batch.span;
  for_each_live(
      batch.rows * spans, warp_in_grid(), warps_in_grid(),
      [&](uint32_t item) { return batch.wants(call, item / spans); },
      [&](uint32_t item) {
        const Scanner<Real, Pass::kFirst, kGumbel, kScored> scanner(call, batch, item / spans, -kInfinity);
        const int from = item % spans * batch.span, to = min(from + batch.span, batch.tiles);
#pragma unroll 1
        for (int index = from; index < to; ++index) {
          if (index + 1 < to) scanner.row().template prefetch_tile<Real>((index + 1) * kTile);
          scanner.scan(index);
        }
      });
}

}  // namespace mdm::cuda
