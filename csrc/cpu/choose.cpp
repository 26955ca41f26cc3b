// The kernels that read no logits.
#include <algorithm>
#include <vector>

#include "cpu/calls.h"

namespace mdm::cpu {
namespace {

// The masks of one sequence as bits, with a Fenwick tree over their 64-bit words: taking one costs O(log L).
class Masks {
 public:
  explicit Masks(int64_t length) : length_(length), words_((length + 63) / 64), tree_(words_.size() + 1) {}

  // Returns how many there are.
  int64_t load(const int64_t* x, int64_t mask_id) {
    std::fill(tree_.begin(), tree_.end(), 0);
    int64_t count = 0;
    for (size_t w = 0; w < words_.size(); ++w) {
      uint64_t bits = 0;
      for (int64_t l = std::min<int64_t>(length_, 64 * (w + 1)); l-- > int64_t(64 * w);)
        bits = 2 * bits + (x[l] == mask_id);
      words_[w] = bits;
      add(w, __builtin_popcountll(bits));
      count += __builtin_popcountll(bits);
    }
    return count;
  }

  // Removes mask number `rank` from the left, and returns its position.
  int64_t take(int64_t rank) {
    size_t w = 0;
    for (size_t step = size_t{1} << (63 - __builtin_clzll(words_.size())); step > 0; step /= 2)
      if (w + step < tree_.size() && tree_[w + step] <= rank) rank -= tree_[w += step];
    uint64_t bits = words_[w];
    for (; rank > 0; --rank) bits &= bits - 1;
    const int bit = __builtin_ctzll(bits);
    words_[w] ^= uint64_t{1} << bit;
    add(w, -1);
    return 64 * w + bit;
  }

 private:
  const int64_t length_;
  std::vector<uint64_t> words_;
  std::vector<int64_t> tree_;

  void add(size_t w, int64_t change) {
    for (size_t node = w + 1; node < tree_.size(); node += node & -node) tree_[node] += change;
  }
};

}  // namespace

Tally run(const Choice& call, Machine) {
  Masks masks(call.length);
  for (int b = 0; b < call.batch; ++b) {
    const int64_t start = int64_t{b} * call.length;
    const RowKeys keys = call.keys.at(start);
    const int64_t count = masks.load(call.x + start, call.mask_id), wanted = std::min(count, call.counts[b]);
    int64_t* const places = call.places + int64_t{b} * call.width;
    std::fill(places, places + call.width, -1);
    for (int turn = 0; turn < call.width && turn < wanted; ++turn) {
      const double u = keys.uniform(kChoice, MDM_FAULT_SITE(choice_index, turn));
      places[turn] = start + masks.take(u * (count - turn));  // u <= 1 - 2^-53, so u n rounds to less than n.
    }
  }
  return {};
}

Tally run(const CoinFlips& call, Machine) {
  for (int b = 0; b < call.batch; ++b) {
    const CoinFlips::Chances chances = call.chances(MDM_FAULT_SITE(flip_sequence, b));
    for (int l = 0; l < call.length; ++l) call.flip(b * call.length + l, chances);
  }
  return {};
}

Tally run(const RandomWords& call, Machine) {
  for (int64_t n = 0; n < call.size; ++n) MDM_FAULT_SITE(random_words, call).write(n);
  return {};
}

}  // namespace mdm::cpu
