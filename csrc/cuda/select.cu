// One step of confidence decoding: draw, rank, redo in float64 what is too near the cut to call, and write. Which
// kernels are launched depends on the options and the shapes, and never on the data.
#include "cuda/launch.cuh"
#include "cuda/ranking.cuh"

namespace mdm::cuda {

constexpr int kRankingThreads = 512;

__global__ void __launch_bounds__(kItemThreads) candidates_kernel(const Selection call, const Standings standings) {
  for_each_item(call.size(), [&](int64_t n) { standings.places[n] = call.candidate(n); });
}

template <class Tag>
__global__ void __launch_bounds__(kRankingThreads, 1) doubt_kernel(const Selection call, const Standings standings) {
  for (uint32_t sequence = blockIdx.x; sequence < call.sequences(); sequence += gridDim.x) {
    Ranking<Tag> ranking(call, standings, sequence);
    ranking.rank([](double shortfall) { return Rule::coarsened(shortfall); }, [](int64_t, int64_t) {});
    ranking.mark_those_in_doubt();
  }
}

template <class Tag>
__global__ void __launch_bounds__(kRankingThreads, 1) reveal_kernel(const Selection call, const Standings standings) {
  for (uint32_t sequence = blockIdx.x; sequence < call.sequences(); sequence += gridDim.x) {
    Ranking<Tag> ranking(call, standings, sequence);
    ranking.rank([&](double shortfall) { return call.rule.key(shortfall); },
                 [&](int64_t n, int64_t place) { standings.places[n] = call.write(n, place, -1, 0, false); });
    const uint32_t count = ranking.count(1);
    for (uint32_t rank = threadIdx.x; rank < ranking.size(); rank += blockDim.x) {
      const int64_t n = ranking.entry(rank);
      const double logprob = ranking.stats_of(n).logprob;
      standings.places[n] = call.write(n, call.draw.rows.place(n), standings.tokens[n], logprob, rank < count);
    }
  }
}

namespace {

bool is_drawn(const Selection& call) { return call.draw.tokens; }
bool sorts_in_shared_memory(const Selection& call) { return call.window.width <= kSharedWidth; }

// The draws' own workspace comes first.
Standings standings_in(Arrays& arrays, const Queue& queue, const Selection& call) {
  const int64_t size = call.size();
  Standings standings = {call.draw.tokens, call.draw.table};
  if (!is_drawn(call)) {
    arrays.take<char>(workspace_bytes(queue, call.draw));
    standings.tokens = arrays.take<int64_t>(size);
    standings.table = arrays.take<double>(RowStats::kCount * size);
  }
  standings.shortfalls = arrays.take<double>(size);
  standings.places = arrays.take<int64_t>(size);
  if (!sorts_in_shared_memory(call)) {
    standings.keys = arrays.take<int64_t>(size);
    standings.tags = arrays.take<uint32_t>(size);
  }
  return standings;
}

Shape ranking_shape(const Selection& call) {
  const int threads = threads_for(call.window.width, kRankingThreads);
  return {call.sequences(), threads, kRankingThreads / threads, ranking_shared_bytes(call.window.width)};
}

void draw_candidates(const Queue& queue, const Selection& call, const Standings& standings, char* workspace) {
  const int64_t* places = call.draw.rows.places;
  if (call.window.flags || call.draw.request.canvas.tokens) {
    launch(queue, shape_for_items(call.size()), candidates_kernel, call, standings);
    places = standings.places;
  }
  const Draw draw = call.draw_for_rule(places, call.first_draw_in_float64(), standings.tokens, standings.table);
  run(queue, draw, workspace);

  const bool may_doubt = call.may_doubt(always_in_float64(draw.rows));  // Fault site: may_doubt
  if (!may_doubt) return;
  const auto doubt = sorts_in_shared_memory(call) ? doubt_kernel<uint16_t> : doubt_kernel<uint32_t>;
  launch(queue, ranking_shape(call), doubt, call, standings);
  redo_undecided(queue, draw, workspace);
}

}  // namespace

int64_t workspace_bytes(const Queue& queue, const Selection& call) {
  Arrays arrays(nullptr);
  standings_in(arrays, queue, call);
  return arrays.bytes();
}

void run(const Queue& queue, const Selection& call, char* workspace) {
  enter(queue);
  Arrays arrays(workspace);
  const Standings standings = standings_in(arrays, queue, call);
  if (!is_drawn(call)) draw_candidates(queue, call, standings, workspace);
  const auto reveal = sorts_in_shared_memory(call) ? reveal_kernel<uint16_t> : reveal_kernel<uint32_t>;
  launch(queue, ranking_shape(call), reveal, call, standings);
  if (call.rescores()) run(queue, call.draw_for_canvas(standings.places, standings.tokens, standings.table), workspace);
}

}  // namespace mdm::cuda
