// Sums and draws each class of a row in float64, with a block for each. A warp has a stretch of the class's tokens, so
// its loads coalesce as far as the class allows, and only one warp has to go back for the draw.
#include "cuda/block.cuh"
#include "cuda/launch.cuh"

namespace mdm::cuda {

constexpr int kClassThreads = 256, kClassBlocks = 2;

// No value may be NaN. This is also a barrier.
MDM_DEVICE double block_max(double value) {
  double* const tops = dynamic_shared<double>();
  const int warp = warp_in_block();
  const double own = team_max(value);
  if (lane() == 0) tops[warp] = own;
  __syncthreads();
  const double top = team_max(lane() < warps_in_block() ? tops[lane()] : -INFINITY);
  __syncthreads();
  return top;
}

// One class of an entry whose options are in range.
class ClassTokens {
 public:
  MDM_DEVICE ClassTokens(const ClassDraw& call, int64_t n, int c)
      : call_(call),
        entry_(n),
        members_(call.classes.members + call.classes.starts[c]),
        allowed_(call.draw.params.allowed.row(static_cast<uint32_t>(call.draw.rows.place(n)))),
        temperature_(call.draw.row_params(n).temperature),
        cutoff_(call.cutoff(n)) {
    const int stretch = (call.classes.count(c) + blockDim.x - 1) / blockDim.x * kLanes;
    begin_ = warp_in_block() * stretch;
    end_ = min(begin_ + stretch, call.classes.count(c));
  }

  // Every thread gets the same.
  MDM_DEVICE ClassStats stats() {
    ClassStats stats;
    find_top();
    stats.top = top_ < INFINITY ? top_ : NAN;
    if (!(stats.top > -INFINITY)) return stats;

    double rest = 0, moment = 0, second_gap = -INFINITY;
    for (int i = begin_ + lane(); i < end_; i += kLanes) {
      const double gap = i == argmax_ ? -INFINITY : gap_at(i), weight = library_exp(gap);
      rest += weight;
      moment += weight > 0 ? weight * gap : 0;
      second_gap = gap > second_gap ? gap : second_gap;
    }
    const Scanned<double> sums = block_scan(rest, Sum{});
    stats.argmax = members_[argmax_];
    stats.second_gap = block_max(second_gap);
    stats.rest = sums.total;
    stats.moment = -block_scan(-moment, Sum{}).total;
    const int drawn = temperature_ == 0 || stats.rest == 0 ? argmax_ : draw(sums);
    stats.token = members_[drawn];
    stats.value = value_at(drawn);
    return stats;
  }

 private:
  // -inf for a banned token, and +inf for one that makes the row invalid.
  MDM_DEVICE double value_at(int i) const {
    const SamplingParams& params = call_.draw.params;
    const int token = members_[i];
    if (!params.allowed.allows(allowed_, token)) return -INFINITY;
    const double x = call_.draw.rows.value(entry_, token);
    if (!(x < INFINITY)) return INFINITY;
    return params.exclude.contains(token) ? -INFINITY : x;
  }

  MDM_DEVICE double gap_at(int i) const {
    if (i == argmax_) return 0;
    const double x = value_at(i);
    return x < cutoff_ ? -INFINITY : (x - top_) / (temperature_ == 0 ? 1 : temperature_);
  }

  MDM_DEVICE void find_top() {
    double best = -INFINITY, index = INFINITY;
    for (int i = begin_ + lane(); i < end_; i += kLanes) {
      const double x = value_at(i);
      if (x > best) best = x, index = i;
    }
    top_ = block_max(best);
    const double lowest = -block_max(best == top_ ? -index : -INFINITY);
    argmax_ = lowest < INFINITY ? static_cast<int>(lowest) : -1;
  }

  // The last warp that has any weight, and starts at or below the target, holds the crossing.
  MDM_DEVICE int draw(Scanned<double> sums) const {
    const double target = call_.draw.uniform(entry_) * (1 + sums.total);
    const double before = __shfl_sync(kAllLanes, sums.before, 0) + (argmax_ < begin_);
    const int warp = warp_in_block();
    bool has_weight = false;
    for (int base = begin_; base < end_ && before <= target && !has_weight; base += kLanes)
      has_weight = __ballot_sync(kAllLanes, weight_at(base + lane()) > 0);
    const bool holds_crossing = block_max(has_weight ? warp : -1) == warp;
    Crossing crossing;
    for (int base = begin_; holds_crossing && base < end_ && !crossing.found; base += kLanes) {
      const double weights[] = {weight_at(base + lane())};
      crossing.advance(weights, base + lane(), target - before);
    }
    return static_cast<int>(block_max(crossing.index));
  }

  MDM_DEVICE double weight_at(int i) const { return i < end_ ? library_exp(gap_at(i)) : 0; }

  const ClassDraw& call_;
  const int64_t entry_;
  const int32_t* const members_;
  const uint8_t* const allowed_;
  const double temperature_, cutoff_;
  int begin_, end_;  // This warp's stretch of `members_`.
  double top_ = 0;
  int argmax_ = -1;  // An index into `members_`.
};

__global__ void __launch_bounds__(kClassThreads, kClassBlocks) classes_kernel(const ClassDraw call) {
  const Draw& draw = call.draw;
  // Entries vary fastest, so that the blocks take turns at a large class.
  for (int64_t item = blockIdx.x; item < draw.rows.size * call.classes.size; item += gridDim.x) {
    const int64_t n = item % draw.rows.size;
    const int c = static_cast<int>(item / draw.rows.size);
    ClassStats stats = {NAN};
    if (draw.rows.place(n) >= 0 && draw.options_in_range(n)) {
      stats = ClassTokens(call, n, c).stats();
      if (draw.request.given) stats.token = draw.given(n), stats.value = call.value(n, draw.given(n));
    }
    if (threadIdx.x == 0) call.write(n, c, stats);
  }
}

void run(const Queue& queue, const ClassDraw& call, char*) {
  enter(queue);
  const int threads = threads_for(divide_up(call.draw.rows.vocabulary, 8), kClassThreads);
  launch(queue, {call.draw.rows.size * call.classes.size, threads, 8, kScanBytes}, classes_kernel, call);
}

}  // namespace mdm::cuda
