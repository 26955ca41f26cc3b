// The valid candidates of one sequence, from best to worst, held by one block. csrc/common/select.h has the rule.
#pragma once

#include "cuda/block.cuh"
#include "cuda/keys.cuh"
#include "cuda/standings.h"

namespace mdm::cuda {

MDM_INLINE int ranking_shared_bytes(int width) {
  const int sorted_here = width <= kSharedWidth ? width : 0;  // Fault site: room_to_sort
  return kScanBytes + sorted_here * (sizeof(int64_t) + sizeof(uint32_t));
}

// Every thread of the block must make each call that is not marked as a look-up, and gets the same result. A
// candidate is sorted as a key and a *tag*: its tier in the top bit, and below that its index in the window.
class Ranking {
 public:
  MDM_DEVICE Ranking(const Selection& call, const Standings& standings, int sequence)
      : call_(call),
        rule_(call.rule),
        standings_(standings),
        sequence_(sequence),
        first_(sequence * call.window.width) {
    if (call.window.width <= kSharedWidth) {
      keys_ = dynamic_shared<int64_t>() + kScanBytes / sizeof(int64_t);
      tags_ = reinterpret_cast<uint32_t*>(keys_ + call.window.width);
    } else {
      keys_ = standings.keys + first_;
      tags_ = standings.tags + first_;
    }
  }

  // Ranks the candidates, and writes the sequence's results. With `may_doubt` their statistics are float32's: if those
  // could change the outcome, it writes no choice, and calls doubt(entry) on each that float64 has to redo.
  template <class Doubt>
  MDM_DEVICE void reveal(bool may_doubt, Doubt doubt) {
#pragma unroll 1
    for (bool checking = may_doubt;; checking = false) {
      rank(checking);
      if (checking && __syncthreads_or(find_doubts(doubt))) return;
      const bool is_rules_order = !checking || rule_.round_to < 0;  // Fault site: rules_order
      if (is_rules_order) break;
    }
    const uint32_t revealed = count(1);
    if (threadIdx.x == 0) call_.window.write_left(sequence_, size_, revealed);
    for (uint32_t rank = threadIdx.x; rank < size_; rank += blockDim.x) {
      const int64_t n = entry(rank);
      const double logprob = stats_of(n).logprob;
      standings_.places[n] = call_.write(n, call_.draw.rows.place(n), standings_.tokens[n], logprob, rank < revealed);
    }
  }

 private:
  static constexpr uint32_t kLastBit = 1u << 31;

  // Ranks the valid candidates by the rule's key or, if `unrounded`, by shortfall. Writes the other entries' results.
  MDM_DEVICE void rank(bool unrounded) {
    const auto is_valid = [&](uint32_t index) {
      const int64_t n = first_ + index, place = call_.candidate(n);
      const bool valid = place >= 0 && standings_.tokens[n] >= 0;
      if (!valid) standings_.places[n] = call_.write(n, place, -1, 0, false);
      return valid;
    };
    size_ = compact(call_.window.width, is_valid, [&](uint32_t index, int earlier) {
      const int64_t n = first_ + index;
      const double shortfall = call_.shortfall(n, stats_of(n));
      standings_.shortfalls[n] = shortfall;
      keys_[earlier] = key_of(unrounded ? Rule::coarsened(shortfall) : rule_.key(shortfall));
      tags_[earlier] = call_.tier(standings_.tokens[n]) == kLast ? kLastBit | index : index;
    });
    __syncthreads();
    sort();
  }

  // How many are revealed if every shortfall and entropy is `scale` times what was measured.
  MDM_DEVICE int count(double scale) const {
    if (rule_.limit == Limit::kNone) return call_.count(sequence_, 0, size_);
    const int own = rule_.limit == Limit::kEntropyBound ? last_within_bound(scale) : last_confident_enough(scale);
    return call_.count(sequence_, block_scan(own, Largest{}).total, size_);
  }

  // Calls `doubt` on each candidate whose error could change the outcome, and returns whether this thread did.
  template <class Doubt>
  MDM_DEVICE bool find_doubts(Doubt doubt) const {
    const int fewest = count(1 + kScoreError);
    const int most = count(1 - kScoreError);  // Fault site: most_revealed
    if (most == 0) return false;
    const int last_in = fewest - 1, first_out = min(most, static_cast<int>(size_) - 1);
    if (fewest == most && (most == size_ || !may_swap(last_in, first_out))) return false;
    const bool sum_in_doubt = rule_.limit == Limit::kEntropyBound && fewest < most;  // Fault site: sum_in_doubt
    bool found = false;
    for (int64_t rank = threadIdx.x; rank < size_; rank += blockDim.x) {
      const bool matters = rank < last_in     ? sum_in_doubt || may_swap(rank, last_in)
                           : rank > first_out ? may_swap(first_out, rank)
                                              : true;
      if (matters && lowest_key(rank) < highest_key(rank)) {
        doubt(entry(rank));
        found = true;
      }
    }
    return found;
  }

  // Look-ups.
  MDM_DEVICE int64_t entry(uint32_t rank) const { return first_ + (tags_[rank] & ~kLastBit); }
  MDM_DEVICE RowStats stats_of(int64_t n) const {
    return rule_.scores == Scores::kNone ? RowStats{} : RowStats::load(standings_.table, call_.size(), n);
  }

  MDM_DEVICE double shortfall(uint32_t rank) const { return standings_.shortfalls[entry(rank)]; }
  MDM_DEVICE double lowest_key(uint32_t rank) const { return rule_.key(shortfall(rank) * (1 + kScoreError)); }
  MDM_DEVICE double highest_key(uint32_t rank) const { return rule_.key(shortfall(rank) * (1 - kScoreError)); }
  MDM_DEVICE bool same_tier(uint32_t a, uint32_t b) const { return !((tags_[a] ^ tags_[b]) & kLastBit); }

  MDM_DEVICE bool may_swap(uint32_t better, uint32_t worse) const {
    return same_tier(better, worse) && lowest_key(better) <= highest_key(worse);
  }

  MDM_DEVICE void put_in_order(uint32_t front, uint32_t back) const {
    const int64_t front_key = keys_[front], back_key = keys_[back];
    const uint32_t front_tag = tags_[front], back_tag = tags_[back];
    const bool by_tag = !same_tier(front, back) || front_key == back_key;  // Fault site: ranked_by_tag
    if (by_tag ? front_tag < back_tag : front_key > back_key) return;
    keys_[front] = back_key;
    keys_[back] = front_key;
    tags_[front] = back_tag;
    tags_[back] = front_tag;
  }

  // A bitonic network. Each merge starts on mirror images, so all pairs sort the same way and no padding is needed.
  MDM_DEVICE void sort() const {
    for (uint32_t run = 1; run < size_; run *= 2) {
      for (uint32_t step = run; step > 0; step /= 2) {
        for (uint32_t pair = threadIdx.x;; pair += blockDim.x) {
          const uint32_t front = 2 * pair - (pair & (step - 1));
          if (front >= size_) break;
          const uint32_t back = front ^ (step == run ? 2 * run - 1 : step);
          const bool exists = back < size_;  // Fault site: partner_exists
          if (exists) put_in_order(front, back);
        }
        __syncthreads();
      }
    }
  }

  // These two return the last position, from 1, that passes among this thread's ranks in the first tier, or 0.
  MDM_DEVICE int last_confident_enough(double scale) const {
    int passed = 0;
    for (uint32_t rank = threadIdx.x; rank < size_ && same_tier(0, rank); rank += blockDim.x) {
      if (rule_.confident_enough(shortfall(rank) * scale, rank + 1)) passed = rank + 1;
    }
    return passed;
  }

  MDM_DEVICE int last_within_bound(double scale) const {
    int passed = 0;
    double spent = 0, largest = 0;  // By the ranks before `base`.
    for (uint32_t base = 0; base < size_; base += blockDim.x) {
      const uint32_t rank = base + threadIdx.x;
      const bool counts = rank < size_ && same_tier(0, rank);
      const double entropy = counts ? stats_of(entry(rank)).entropy * scale : 0;
      const Scanned<double> maxima = block_scan(entropy, Largest{});
      const double largest_before = fmax(largest, maxima.before);
      const double cost = fmin(entropy, largest_before);
      const Scanned<double> costs = block_scan(cost, Sum{});
      if (counts && rule_.within_bound(spent + costs.before + cost, fmax(entropy, largest_before))) passed = rank + 1;
      spent = spent + costs.total;  // Fault site: spent_so_far
      largest = fmax(largest, maxima.total);
    }
    return passed;
  }

  const Selection& call_;
  const Rule& rule_;
  const Standings& standings_;
  const int sequence_;
  const int64_t first_;  // The sequence's first entry.
  int64_t* keys_;
  uint32_t* tags_;
  uint32_t size_ = 0;
};

}  // namespace mdm::cuda
