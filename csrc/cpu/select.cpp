// One step of confidence decoding: draw, rank, redo in float64 what is too near the cut to call, and write.
#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/calls.h"

namespace mdm::cpu {
namespace {

struct Candidate {
  int64_t entry, token;
  Tier tier;
  double shortfall, entropy, logprob;
  double key;
};

struct GoesFirst {
  bool operator()(const Candidate& a, const Candidate& b) const {
    if (a.tier != b.tier) return a.tier < b.tier;
    return a.key != b.key ? a.key > b.key : MDM_FAULT_SITE(ties_go_left, a.entry < b.entry);
  }
};

// The results of one draw.
class Results {
 public:
  explicit Results(int64_t size) : tokens_(new int64_t[size]), table_(new double[RowStats::kCount * size]) {}

  int64_t* tokens() const { return tokens_.get(); }
  double* table() const { return table_.get(); }

 private:
  std::unique_ptr<int64_t[]> tokens_;
  std::unique_ptr<double[]> table_;
};

// The valid candidates of one sequence, from best to worst.
class Ranking {
 public:
  Ranking(const Selection& call, int sequence, Candidate* begin, Candidate* end)
      : call_(call), rule_(call.rule), sequence_(sequence), ranked_(begin), size_(static_cast<int>(end - begin)) {}

  int size() const { return size_; }
  Candidate& operator[](int rank) const { return ranked_[rank]; }

  template <class Key>
  void sort_by(Key key) const {
    set_keys(key);
    std::sort(ranked_, ranked_ + size_, GoesFirst());
  }

  // Moves those that are revealed to the front, and returns how many they are.
  int put_revealed_first() const {
    const auto key = [&](double shortfall) { return rule_.key(shortfall); };
    if (rule_.limit != Limit::kNone) {
      sort_by(key);
      return count(1);
    }
    set_keys(key);
    const int revealed = count(1);  // With no limit it does not depend on the order.
    std::partial_sort(ranked_, ranked_ + revealed, ranked_ + size_, GoesFirst());
    return revealed;
  }

  // How many are revealed if every shortfall and entropy is `scale` times what was measured.
  int count(double scale) const {
    int passed = 0;
    double spent = 0, largest = 0;
    for (int rank = 0; rule_.limit != Limit::kNone && rank < size_ && ranked_[rank].tier == ranked_[0].tier; ++rank) {
      const double entropy = ranked_[rank].entropy * scale;
      spent += std::min(entropy, largest);
      largest = std::max(entropy, largest);
      const bool passes = rule_.limit == Limit::kEntropyBound
                              ? rule_.within_bound(spent, largest)
                              : rule_.confident_enough(ranked_[rank].shortfall * scale, rank + 1);
      if (passes) passed = rank + 1;
    }
    return call_.count(sequence_, passed, size_);
  }

  // Calls doubt(candidate) on each whose error could change the outcome. They must be sorted by shortfall, unrounded.
  template <class Doubt>
  void for_each_in_doubt(Doubt doubt) const {
    const double error = MDM_FAULT_SITE(doubt_of_the_count, kScoreError);
    const int fewest = count(1 + error), most = count(1 - error);
    if (most == 0) return;
    const int last_in = fewest - 1, first_out = std::min(most, size_ - 1);
    if (fewest == most && (most == size_ || !may_swap(last_in, first_out))) return;
    const bool sum_in_doubt = rule_.limit == Limit::kEntropyBound && MDM_FAULT_SITE(doubt_of_the_sum, fewest < most);
    for (int rank = 0; rank < size_; ++rank) {
      bool matters = true;
      if (rank < last_in) matters = sum_in_doubt || MDM_FAULT_SITE(doubt_above_the_cut, may_swap(rank, last_in));
      if (rank > first_out) matters = MDM_FAULT_SITE(doubt_below_the_cut, may_swap(first_out, rank));
      if (matters && lowest_key(rank) < highest_key(rank)) doubt(ranked_[rank]);
    }
  }

 private:
  template <class Key>
  void set_keys(Key key) const {
    for (int rank = 0; rank < size_; ++rank) ranked_[rank].key = key(ranked_[rank].shortfall);
  }

  double lowest_key(int rank) const { return rule_.key(ranked_[rank].shortfall * (1 + kScoreError)); }
  double highest_key(int rank) const { return rule_.key(ranked_[rank].shortfall * (1 - kScoreError)); }

  bool may_swap(int better, int worse) const {
    return ranked_[better].tier == ranked_[worse].tier && lowest_key(better) <= highest_key(worse);
  }

  const Selection& call_;
  const Rule& rule_;
  const int sequence_;
  Candidate* const ranked_;
  const int size_;
};

class Selector {
 public:
  Selector(const Selection& call, Machine machine) : call_(call), machine_(machine), places_(call.size()) {
    for (int64_t n = 0; n < call.size(); ++n) places_[n] = call.candidate(n);
  }

  Tally select() {
    draw_candidates();
    if (MDM_FAULT_SITE(float64_redo, call_.may_doubt(always_in_float64(call_.draw.rows)))) redo_those_in_doubt();
    reveal();
    return tally_;
  }

 private:
  Candidate measured(int64_t n, const int64_t* tokens, const double* table) const {
    const RowStats stats = call_.rule.scores == Scores::kNone ? RowStats{} : RowStats::load(table, call_.size(), n);
    return {n, tokens[n], call_.tier(tokens[n]), call_.shortfall(n, stats), stats.entropy, stats.logprob, 0};
  }

  void draw(const std::vector<int64_t>& places, bool in_float64, const Results& results) {
    const Draw part = call_.draw_for_rule(places.data(), in_float64, results.tokens(), results.table());
    tally_.redone += run(part, machine_).redone;
  }

  // Lists each sequence's valid candidates, and writes the outcome of every other entry.
  void draw_candidates() {
    const bool given = call_.draw.tokens;
    const Results own(given ? 0 : call_.size());
    if (!given) draw(places_, call_.first_draw_in_float64(), own);
    const int64_t* const tokens = given ? call_.draw.tokens : own.tokens();
    const double* const table = given ? call_.draw.table : own.table();

    candidates_.reserve(call_.size());  // The rankings point into it.
    rankings_.reserve(call_.sequences());
    for (int sequence = 0; sequence < call_.sequences(); ++sequence) {
      Candidate* const begin = candidates_.data() + candidates_.size();
      for (int64_t n = int64_t{sequence} * call_.window.width, end = n + call_.window.width; n < end; ++n) {
        if (places_[n] >= 0 && tokens[n] >= 0) {
          candidates_.push_back(measured(n, tokens, table));
        } else {
          tally_.invalid += places_[n] >= 0;
          call_.write(n, places_[n], -1, 0, false);
        }
      }
      rankings_.emplace_back(call_, sequence, begin, candidates_.data() + candidates_.size());
    }
  }

  void redo_those_in_doubt() {
    std::vector<Candidate*> doubtful;
    for (const Ranking& ranking : rankings_) {
      ranking.sort_by([](double shortfall) { return Rule::coarsened(shortfall); });
      ranking.for_each_in_doubt([&](Candidate& candidate) { doubtful.push_back(&candidate); });
    }
    if (doubtful.empty()) return;
    std::vector<int64_t> places(call_.size(), -1);
    for (const Candidate* candidate : doubtful) places[candidate->entry] = places_[candidate->entry];
    const Results exact(call_.size());
    draw(places, true, exact);
    for (Candidate* candidate : doubtful) *candidate = measured(candidate->entry, exact.tokens(), exact.table());
    tally_.redone += doubtful.size();
  }

  void reveal() {
    std::vector<int64_t> to_rescore(call_.rescores() ? call_.size() : 0, -1);
    for (int sequence = 0; sequence < call_.sequences(); ++sequence) {
      const Ranking& ranking = rankings_[sequence];
      const int count = ranking.put_revealed_first();
      call_.window.write_left(sequence, ranking.size(), count);
      for (int rank = 0; rank < ranking.size(); ++rank) {
        const Candidate& own = ranking[rank];
        const int64_t place = call_.write(own.entry, places_[own.entry], own.token, own.logprob, rank < count);
        if (place >= 0) to_rescore[own.entry] = place;
      }
    }
    if (!call_.rescores()) return;
    const Results unused(call_.size());
    run(call_.draw_for_canvas(to_rescore.data(), unused.tokens(), unused.table()), machine_);
  }

  const Selection& call_;
  const Machine machine_;
  std::vector<int64_t> places_;  // Of the candidates, and -1 elsewhere.
  std::vector<Candidate> candidates_;
  std::vector<Ranking> rankings_;
  Tally tally_;
};

}  // namespace

Tally run(const Selection& call, Machine machine) { return Selector(call, machine).select(); }

}  // namespace mdm::cpu
