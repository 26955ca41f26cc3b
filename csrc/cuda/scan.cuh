// The one pass over device memory: each warp reads tiles and leaves a summary of each. Tiles are independent, so a
// few rows fill the GPU as well as many do.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/race.cuh"

namespace mdm::cuda {

constexpr int kScanThreads = 128;
// Blocks on each multiprocessor, which caps the registers. The race needs more of them, for Philox's round keys.
template <class Real, bool kGumbel>
constexpr int kScanBlocks = sizeof(Real) == 8 ? 3
                            : kGumbel         ? 4
                                              : 5;

// kGumbel and kScored say what the call may ask for. Leaving one out frees its registers.
template <class Real, bool kGumbel, bool kScored>
MDM_DEVICE void scan_span(const Draw& call, const Batch& batch, uint32_t i, int from, int to) {
  const Law& law = call.law;
  const Row row(call, batch.first + i);
  const Weigher<Real> drawn{batch.temperature_of(call, i), law.weights};
  const Weigher<Real> scored{scored_temperature(call, drawn.temperature), false};
  const Noise noise(law, call.row_keys(batch.first + i));
  const Real cutoff = batch.cutoff_of<Real>(i);
  const bool filtered = batch.cutoffs;
  const bool gumbel = kGumbel && (sizeof(Real) == 4 || law.gumbel);
  const bool raw = kScored && call.request.scores == Scores::kRaw;
  const bool processed = kScored && scores_survivors(call, drawn.temperature);
  const bool scores_what_it_draws = processed || (raw && !filtered && drawn.temperature.value == 1);
  Summary* const summaries = batch.summaries_of(i);

#pragma unroll 1
  for (int index = from; index < to; ++index) {
    if (index + 1 < to) row.prefetch_tile<Real>((index + 1) * kTile);
    Tile<Real> tile(row, index);
    // Float64 has no use for the lane's own.
    const bool knows_top = sizeof(Real) == 8 && batch.has_tops;
    const Real own_top = knows_top ? static_cast<Real>(summaries[index].top) : lane_top(tile);
    const Real top = team_max(own_top);
    Summary summary{top, gumbel ? -kInfinity : 0.0f, {0, 0}};
    if (is_drawable(top, law)) {
      const bool survives = !filtered || top >= cutoff;
      const bool drawing = survives && !drawn.temperature.greedy;
      if (survives && filtered && !raw) tile.drop_below(cutoff, nothing(law));
      if (raw || (survives && processed)) summary.scored = scored.template sums<true>(tile, own_top, top);
      if (drawing && filtered && raw) tile.drop_below(cutoff, nothing(law));
      if (drawing && gumbel) {
        summary.key = race_bound(tile, row, noise, drawn, top);
      } else if (drawing) {
        summary.key = scores_what_it_draws ? summary.scored.mass : drawn.template sums<false>(tile, own_top, top).mass;
      }
    }
    if (knows_top) __syncwarp();  // Every lane has read the summary that this replaces.
    if (lane() == 0) summaries[index] = summary;
  }
}

template <class Real, bool kGumbel, bool kScored>
__global__ void __launch_bounds__(kScanThreads, kScanBlocks<Real, kGumbel>)
    scan_kernel(const Draw call, const Batch batch) {
  const uint32_t spans = (batch.tiles + batch.span - 1) / batch.span;
  for_each_live(
      batch.rows * spans, warp_in_grid(), warps_in_grid(),
      [&](uint32_t item) { return batch.wants(call, item / spans); },
      [&](uint32_t item) {
        const int from = item % spans * batch.span;
        scan_span<Real, kGumbel, kScored>(call, batch, item / spans, from, min(from + batch.span, batch.tiles));
      });
}

}  // namespace mdm::cuda
