// Which kernels a draw launches, and in what shape.
#include "cuda/decide.cuh"
#include "cuda/draw.h"
#include "cuda/launch.cuh"
#include "cuda/packed.cuh"
#include "cuda/scan.cuh"

namespace mdm::cuda {
namespace {

// Longer spans spread a row's set-up over more tiles, but leave the GPU idler when most rows are skipped.
constexpr int kLongestSpan = 8, kLongestSpanWithSkips = 4;
// Keeps the count of a batch's tiles, plus one stride of the grid, within 32 bits.
constexpr int64_t kMostTiles = int64_t{1} << 30;

// A greedy row's filters matter only to its statistics.
bool needs_cutoffs(const Draw& call) {
  return call.params.filtered() && (!call.params.greedy() || call.request.scores == Scores::kFiltered);
}

// Besides top-p, nothing but a sum can leave a row undecided.
bool needs_sums(const Draw& call) {
  return call.request.scores != Scores::kNone || !(call.params.gumbel || call.params.greedy());
}

bool needs_float64(const Draw& call) {
  const SamplingParams& params = call.params;
  const bool tempered_weights =
      params.weights && params.shares_temperature() && !params.greedy() && params.temperature.value != 1;
  return always_in_float64(call.rows) || call.request.force_float64 || (tempered_weights && needs_sums(call));
}

// A selection's batches hold whole sequences, and at least one.
int64_t rows_per_batch(const Queue& queue, const Draw& call, int width) {
  const Rows& rows = call.rows;
  const int64_t tiles = tiles_in(rows.vocabulary), unit = std::max(width, 1);
  if (unit * tiles > kMostTiles) throw std::length_error("mdm_kernels: one sequence has more than 2^40 logits");
  const int64_t bytes_per_tile = sizeof(Summary) + (call.params.filtered() ? sizeof(double) : 0);
  const int64_t bytes_per_row = (tiles + 1) * bytes_per_tile;  // A row's other arrays take less than one summary.
  const int64_t room = std::min({queue.draw_workspace / bytes_per_row, rows.size, kMostTiles / tiles});
  return std::max(room / unit, int64_t{1}) * unit;
}

// The first batch, which is the largest.
Batch batch_in(Arrays& arrays, const Queue& queue, const Draw& call, int width) {
  Batch batch = {};
  batch.rows = rows_per_batch(queue, call, width);
  batch.width = width;
  batch.tiles = tiles_in(call.rows.vocabulary);
  batch.summaries = arrays.take<Summary>(int64_t{batch.rows} * batch.tiles);
  // Not `needs_cutoffs`: a selection's draws ask for different scores, and share one workspace.
  const bool filtered = call.params.filtered();  // Fault site: room_to_filter
  if (filtered) {
    batch.cutoffs = arrays.take<double>(batch.rows);
    batch.runners_up = arrays.take<double>(int64_t{batch.rows} * batch.tiles);
  }
  const int64_t listed = int64_t{Redo::kRounds} * batch.rows;  // Fault site: room_for_lists
  batch.counters = Redo::kRounds + batch.rows + (width ? batch.rows / width : 0);
  batch.redo.counts = arrays.take<uint32_t>(batch.counters);
  batch.redo.rows = arrays.take<uint32_t>(listed);
  if (!batch.redo.counts) return batch;  // The arrays only measure.
  batch.arrivals = batch.redo.counts + Redo::kRounds;
  batch.redo.pending = batch.arrivals + batch.rows;
  return batch;
}

template <class Real, bool kGumbel, bool kScored>
void launch_scan(const Queue& queue, const Draw& call, Batch batch) {
  const int longest = batch.may_skip(call) ? kLongestSpanWithSkips : kLongestSpan;
  const int64_t warps = queue.multiprocessors * kScanBlocks<Real, kGumbel, kScored> * (kScanThreads / kLanes);
  const int64_t wanted = std::min<int64_t>(divide_up(int64_t{batch.rows} * batch.tiles, warps), longest);
  batch.span = divide_up(batch.tiles, divide_up(batch.tiles, wanted));
  const int64_t items = batch.rows * divide_up(batch.tiles, batch.span);
  const int for_runners_up = batch.cutoffs ? kScanThreads * sizeof(Real) : 0;  // Fault site: room_to_deal
  const Shape shape{divide_up(items, kScanThreads / kLanes), kScanThreads, kScanBlocks<Real, kGumbel, kScored>,
                    reserved_shared_bytes<Real>(kScanThreads) + for_runners_up};
  launch(queue, shape, scan_kernel<Real, kGumbel, kScored>, call, batch);
}

void scan(const Queue& queue, const Draw& call, const Batch& batch) {
  const bool scored = call.request.scores != Scores::kNone;
  if (has_wide_values(call.rows)) {
    (call.params.gumbel ? launch_scan<double, true, true> : launch_scan<double, false, true>)(queue, call, batch);
  } else if (call.params.gumbel) {
    (scored ? launch_scan<float, true, true> : launch_scan<float, true, false>)(queue, call, batch);
  } else {
    (scored ? launch_scan<float, false, true> : launch_scan<float, false, false>)(queue, call, batch);
  }
}

// The scan that filters need first: it gives each tile's top two, the masses for top-p, and any raw scores.
Draw survey_for(const Draw& call, bool exact) {
  Draw survey = call;
  survey.params.gumbel = false;
  survey.request.take_argmax = exact || call.params.top_p.is(1);
  if (exact || call.request.scores != Scores::kRaw) survey.request.scores = Scores::kNone;
  return survey;
}

template <class Real>
void decide(const Queue& queue, const Draw& call, const Batch& batch) {
  const Shape shape{divide_up(batch.rows, kDecideThreads / kLanes), kDecideThreads, kDecideBlocks<Real>,
                    reserved_shared_bytes<Real>(kDecideThreads)};
  launch(queue, shape, decide_kernel<Real>, call, batch);
}

void draw_batch(const Queue& queue, const Draw& call, const Batch& batch, const Contest& contest, char* for_filters) {
  if (batch.cutoffs) {
    scan(queue, survey_for(call, batch.exact), batch);
    filter(queue, call, batch, for_filters);
  } else if (batch.exact) {
    clear(queue, batch.redo.counts, batch.counters * sizeof(uint32_t));
  } else {
    scan(queue, call, batch);
  }
  (has_wide_values(call.rows) ? decide<double> : decide<float>)(queue, call, batch);

  const bool may_be_unsure = batch.cutoffs && !call.params.top_p.is(1) && !batch.exact && !has_wide_values(call.rows);
  if (may_be_unsure) find_unsure_cutoffs(queue, call, batch);
  if (needs_sums(call) || may_be_unsure || batch.exact || batch.width) redo(queue, call, batch, contest, 0);
  if (contest.may_doubt) redo(queue, call, batch, contest, 1);
}

void draw_short_rows(const Queue& queue, const Draw& call, const Batch& batch) {
  const int64_t blocks = divide_up(call.rows.size * team_width(call.rows.vocabulary), kPackedThreads);
  launch(queue, {blocks, kPackedThreads, 8 * kPackedBlocks}, packed_kernel, call, batch);
}

}  // namespace

bool are_short(const Rows& rows) { return rows.vocabulary <= kPackedVocabulary; }

bool always_in_float64(const Rows& rows) { return rows.format == Format::kFloat64 || are_short(rows); }

int64_t draw_workspace_bytes(const Queue& queue, const Draw& call, int width) {
  if (are_short(call.rows)) return 0;
  Arrays arrays(nullptr);
  const Batch batch = batch_in(arrays, queue, call, width);
  if (call.params.filtered()) arrays.take<char>(filter_workspace_bytes(queue, call.rows, batch.rows));
  return arrays.bytes();
}

void draw(const Queue& queue, const Draw& call, const Contest& contest, char* workspace) {
  const Selection& selection = contest.call;
  const Canvas& canvas = selection.draw.request.canvas;
  Arrays arrays(workspace);
  Batch batch = {0, static_cast<uint32_t>(call.rows.size)};
  if (!are_short(call.rows)) batch = batch_in(arrays, queue, call, selection.window.width);
  batch.temperature = Temperature::of(call.params.shared_temperature());
  batch.candidates = {selection.window.flags, canvas.tokens, canvas.mask_id};
  if (are_short(call.rows)) return draw_short_rows(queue, call, batch);

  if (!needs_cutoffs(call)) batch.cutoffs = nullptr;
  batch.exact = needs_float64(call);
  batch.has_tops = batch.cutoffs || !batch.exact;
  char* const for_filters = arrays.take<char>(0);
  for (const int64_t room = batch.rows; batch.first < call.rows.size; batch.first += room) {
    batch.rows = std::min(room, call.rows.size - batch.first);
    draw_batch(queue, call, batch, contest, for_filters);
  }
}

int64_t workspace_bytes(const Queue& queue, const Draw& call) { return draw_workspace_bytes(queue, call, 0); }

void run(const Queue& queue, const Draw& call, char* workspace) {
  enter(queue);
  draw(queue, call, {}, workspace);
}

}  // namespace mdm::cuda
