// What the kernels of one draw share: the rows in hand, their workspace, and how results are written.
#pragma once

#include "cuda/weigher.cuh"

namespace mdm::cuda {

// All that the decision knows of a tile without reading it again.
struct alignas(16) Summary {
  double top;   // Before filters. +inf if the row is invalid.
  double key;   // For the draw: the tile's mass, or the bound on its Gumbel scores.
  Sums scored;  // Of the distribution that is scored.
};

// As a token: float32 was not enough for this row, and float64 is to redo it.
constexpr int kUndecided = -2;

// The rows that float64 is to redo. A selection has a second round, for the rows that its ranking doubts.
struct Redo {
  static constexpr int kRounds = 2;

  uint32_t* counts;   // [kRounds].
  uint32_t* rows;     // [kRounds, the batch's rows], in no fixed order.
  uint32_t* pending;  // [sequences]: how many of each one's rows are listed and not yet done.
};

// In a selection, the entries that are drawn: `Selection::candidate`.
struct Candidates {
  const bool* flags;
  const int64_t* canvas;
  int64_t mask_id;

  MDM_DEVICE bool has(int64_t place) const { return (!flags || flags[place]) && (!canvas || canvas[place] == mask_id); }
};

// Rounded up, a cutoff drops the same float32 values, and takes one register less.
template <class Real>
MDM_DEVICE Real rounded_up(double cutoff) {
  return sizeof(Real) == 4 ? __double2float_ru(cutoff) : cutoff;
}

struct Batch {
  int64_t first;  // Row i of the batch is row first + i of the call.
  uint32_t rows;
  uint32_t width;           // The rows of one sequence in a selection, and otherwise 0.
  int tiles;                // In each row.
  int span;                 // Tiles that a warp scans in one go.
  bool exact;               // Float64 does every row.
  bool has_tops;            // A scan has run, so the summaries hold them.
  Temperature temperature;  // Unless each row has its own.
  Candidates candidates;
  Summary* summaries;  // [rows, tiles].
  double* cutoffs;     // [rows], or null with no filters. Values below them are dropped. NaN if float32 was unsure.
  double* runners_up;  // [rows, tiles], with cutoffs: the second largest value of each tile, before filters.
  Redo redo;
  uint32_t* arrivals;  // [rows]: how many blocks have done their part of each.
  uint32_t counters;   // From redo.counts on. They are cleared by the first launch, and `arrivals` are among them.

  bool may_skip(const Draw& call) const { return call.rows.places || candidates.flags || candidates.canvas; }

  // Nothing may be looked up by the place of a row that is not wanted.
  MDM_DEVICE bool wants(const Draw& call, uint32_t i) const {
    const int64_t n = first + i, place = call.rows.place(n);
    const bool skipped = place < 0;  // Fault site: skipped
    return !skipped && candidates.has(place) && call.options_in_range(n);
  }

  MDM_DEVICE uint32_t* listed(int round) const { return redo.rows + int64_t{round} * rows; }

  // Called by one thread.
  MDM_DEVICE void list_for_redo(uint32_t i, int round) const {
    listed(round)[atomicAdd(redo.counts + round, 1u)] = i;
    const bool holds_up_a_ranking = width > 0;  // Fault site: holds_up_a_ranking
    if (holds_up_a_ranking) atomicAdd(redo.pending + i / width, 1u);
  }

  MDM_DEVICE Temperature temperature_of(const Draw& call, uint32_t i) const {
    return call.params.shares_temperature() ? temperature : Temperature::of(call.row_params(first + i).temperature);
  }

  template <class Real>
  MDM_DEVICE Real cutoff_of(uint32_t i) const {
    return rounded_up<Real>(cutoffs ? cutoffs[i] : -kInfinity);
  }

  MDM_DEVICE Summary* summaries_of(uint32_t i) const { return summaries + int64_t{i} * tiles; }
  MDM_DEVICE double* runners_up_of(uint32_t i) const { return runners_up + int64_t{i} * tiles; }
};

MDM_DEVICE Temperature scored_temperature(const Draw& call, const Temperature& drawn) {
  return call.request.scores == Scores::kRaw ? Temperature::of(1) : drawn;
}

// Whether a row's statistics describe what its filters leave. If not, they are raw, a single point's, or not wanted.
MDM_DEVICE bool scores_survivors(const Draw& call, const Temperature& drawn) {
  return call.request.scores == Scores::kFiltered || (call.request.scores == Scores::kProcessed && !drawn.greedy);
}

struct Result {
  int64_t token = -1;
  RowStats stats;

  MDM_DEVICE void write(const Draw& call, int64_t n) const { call.write(n, token, stats); }
};

}  // namespace mdm::cuda
