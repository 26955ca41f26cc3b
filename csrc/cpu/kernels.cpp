// One row from start to finish. Compiled once for each instruction set, which MDM_ISA names.
#include "cpu/classes.h"
#include "cpu/cutoff.h"
#include "cpu/gradient.h"
#include "cpu/gumbel.h"
#include "cpu/inverse_cdf.h"
#include "cpu/short_rows.h"

namespace mdm::cpu {
namespace {

// What takes the blocks of one pass over a row. Each may be null.
template <class Real>
struct Visitors {
  Masses<Real>* masses = nullptr;
  Race<Real>* race = nullptr;
  Masses<Real>* raw_masses = nullptr;
  WeighedRow* weighed = nullptr;

  MDM_INLINE void add(Block<Real> block, Real top) const {
    if (masses) masses->add(block, top);
    if (race) race->add(block, top);
    if (raw_masses) raw_masses->add(block, top);
    if constexpr (sizeof(Real) == 4) {
      if (weighed) weighed->add(block, top);
    }
  }

  // Takes blocks of [b, end) by `Row::stream`, which serves one visitor at most. Returns the first that is left.
  MDM_INLINE int stream(Row<Real>& row, int b, int end) const {
    if (!!masses + !!race + !!raw_masses + !!weighed > 1) return b;
    if (masses || raw_masses) return (masses ? masses : raw_masses)->stream(row, b, end);
    if constexpr (sizeof(Real) == 4) {
      if (race) return race->stream(b, end);
      return weighed ? weighed->stream(row, b, end) : row.skim(b, end);
    }
    return b;
  }
};

// Returns the token, kInvalid, or for floats kUncertain.
template <class Real>
int draw_row(const Job& job, int64_t n, RowParams own, double* scratch, RowStats& stats) {
  const Scores scores = job.request.scores;
  const bool greedy = own.temperature == 0, is_point = greedy && scores != Scores::kFiltered;
  const bool filtered = own.filtered() && !is_point;
  const bool raw = scores == Scores::kRaw && (own.temperature != 1 || filtered);
  const bool processed = scores != Scores::kNone && !raw && !is_point;
  const bool draws = !greedy && !job.request.take_argmax;
  const bool races = draws && job.params.gumbel, inverts = draws && !job.params.gumbel;
  if (greedy) own.temperature = 1;

  const int64_t stride = Scratch::padded(Scratch::blocks(job));
  static_assert(Scratch::kBlockArrays == 1 + 2 * Masses<Real>::kArrays);
  Row<Real> row(job, n, scratch);
  const double u = inverts ? job.uniform(n) : 0;
  Masses<Real> masses(job, own.temperature, processed, scratch + stride);
  Masses<Real> raw_masses(job, 1, true, scratch + (1 + Masses<Real>::kArrays) * stride);
  Race<Real> race(job, row, own.temperature, job.row_keys(n));

  const bool sums = (inverts || processed) && row.blocks > 1, raw_sums = raw && row.blocks > 1;
  if (sums) masses.clear(row);
  if (raw_sums) raw_masses.clear(row);
  Filters<Real> filters(job, row, own, scratch + Scratch::kBlockArrays * stride);

  // What draws must wait for the cutoff, if there is one.
  const Visitors<Real> drawing = {sums ? &masses : nullptr, races ? &race : nullptr};
  Visitors<Real> first = filtered ? Visitors<Real>{} : drawing;
  first.raw_masses = raw_sums ? &raw_masses : nullptr;
  // Top-p seldom needs every weight at a low temperature, so they do not share the pass with the raw masses.
  first.weighed = filtered && !raw ? filters.weighed_row() : nullptr;
  // A fused value can overflow a float, and be valid.
  if (!row.survey(first)) return MDM_FAULT_SITE(overflow_of_a_float, row.rounded) ? kUncertain : kInvalid;
  const double coldest = raw && own.temperature > 1 ? 1 : own.temperature;
  if (row.rounded && MDM_FAULT_SITE(fused_range, Exp32(coldest).octaves(row.top) > Exp32::kMaxFusedOctave))
    return kUncertain;
  bool has_masses = false;
  if (filtered) {
    has_masses = filters.apply(inverts && !processed ? &masses : nullptr);
    if (job.request.cutoffs) job.request.cutoffs[n] = row.cutoff();
    if (!has_masses) row.revisit(&drawing);
  }
  if ((sums && !has_masses && !masses.finish(row)) || (raw_sums && !raw_masses.finish(row))) return kUncertain;

  int token = !draws ? row.first_top_token() : races ? race.winner : invert_cdf(row, masses, u);
  if constexpr (sizeof(Real) == 4) {
    if (token == kUncertain && masses.unsure.mass > 0 && filters.settle(masses)) token = invert_cdf(row, masses, u);
  }
  if (token == kUncertain || scores == Scores::kNone) return token;
  if (raw) row.set_cutoff(row.nothing);
  const Measures measures = raw || processed ? measure(row, raw ? raw_masses : masses, token, job.given(n))
                                             : Measures::of_point(token, row.top, job.given(n));
  if (sizeof(Real) == 4 && MDM_FAULT_SITE(weights_underflow, near_underflow(measures))) return kUncertain;
  stats = measures.stats();
  return token;
}

// Weights need no exp that float32 could speed up.
MDM_INLINE bool suits_float32(const Job& job, double temperature) {
  if (job.request.force_float64 || job.params.weights || always_in_float64(job.rows)) return false;
  return temperature == 0 || (temperature >= Exp32::kMinTemperature && temperature <= Exp32::kMaxTemperature);
}

void finish_row(const Job& job, int64_t n, double* scratch, Tally& tally) {
  int token = kInvalid;
  RowStats stats;
  if (job.options_in_range(n)) {
    const RowParams own = job.row_params(n);
    const bool tries_float32 = suits_float32(job, own.temperature);
    token = tries_float32 ? draw_row<float>(job, n, own, scratch, stats) : kUncertain;
    tally.redone += tries_float32 && token == kUncertain;
    if (token == kUncertain) token = draw_row<double>(job, n, own, scratch, stats);
  }
  tally.invalid += token == kInvalid;
  job.write(n, token, stats);
}

// A step's rows lie far apart, as do their keys and their places on the canvas. With short rows, waiting for each
// would be most of the time.
MDM_INLINE void prefetch_entry(const Job& job, int64_t n) {
  const int64_t place = job.rows.place(n);
  if (place < 0) return;
  const char* const row = job.rows.data(n);
  const int bytes = job.rows.token_stride == 1 ? job.rows.vocabulary * element_bytes(job.rows.format) : 1;
  for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte);
  const Canvas& canvas = job.request.canvas;
  const void* const tables[] = {job.keys.ids, canvas.tokens, canvas.logprobs, canvas.order};
  for (const void* table : tables)
    if (table) __builtin_prefetch(static_cast<const int64_t*>(table) + place);
}

void finish_short_rows(const Job& job, const int64_t* entries, int count, double* scratch, Tally& tally) {
  int tokens[ShortRows::kMostRows];
  RowStats stats[ShortRows::kMostRows];
  ShortRows::draw(job, entries, count, tokens, stats);
  for (int i = 0; i < count; ++i) {
    tokens[i] >= 0 ? job.write(entries[i], tokens[i], stats[i]) : finish_row(job, entries[i], scratch, tally);
  }
}

Tally draw_rows(const Job& job, int64_t begin, int64_t end, double* scratch) {
  Tally tally;
  const bool are_short = ShortRows::suit(job);
  int64_t waiting[ShortRows::kMostRows];
  int count = 0;
  for (int64_t n = begin; n < end; ++n) {
    if (are_short && job.rows.places && n + 2 * ShortRows::kMostRows < end)
      prefetch_entry(job, n + 2 * ShortRows::kMostRows);
    if (job.rows.place(n) < 0) {
      job.write(n, kInvalid, {});
    } else if (are_short) {
      waiting[count++] = n;
    } else {
      finish_row(job, n, scratch, tally);
    }
    if (count == ShortRows::kMostRows || (count > 0 && n + 1 == end)) {
      finish_short_rows(job, waiting, count, scratch, tally);
      count = 0;
    }
  }
  return tally;
}

void weigh_rows(const Job& job, const Gradient& call, int64_t begin, int64_t end) {
  for (int64_t n = begin; n < end; ++n) {
    const Curve curve = call.curve(n);
    if (curve.flat) {
      memset(call.weights_of(n), 0, call.weights_of(n + 1) - call.weights_of(n));
    } else if (!suits_float32(job, curve.temperature) || !weigh_in_float32(job, call, n, curve)) {
      weigh_in_float64(job, call, n, curve);
    }
    const Format format = job.rows.format;
    store_as(format, &curve.at_given, 1, call.weights_of(n) + int64_t{curve.given} * element_bytes(format));
  }
}

}  // namespace

namespace MDM_ISA {
extern const Kernels kKernels = {draw_rows, weigh_rows, draw_classes, highest, exps, logs};
}  // namespace MDM_ISA
}  // namespace mdm::cpu
