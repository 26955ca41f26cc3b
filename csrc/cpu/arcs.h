// An automaton's edges, merged: an arc stands for all the edges from one state to another. Its label is their class,
// or a set of classes that other arcs may share. A schema's automaton has far fewer arcs and sets than edges.
#pragma once

#include <map>
#include <vector>

#include "common/walk.h"

namespace mdm::cpu {

class Arcs {
 public:
  struct Arc {
    int32_t origin, label, target;
  };

  Arcs(const Automaton& edges, int states, int classes) : classes_(classes) {
    // By the rank of an arc among those of its state.
    std::vector<std::vector<Arc>> ranked(classes);
    std::vector<std::vector<int32_t>> members(classes);
    std::vector<int32_t> rank_to(states, -1), targets;
    for (int state = 0; state < states; ++state) {
      for (int edge = edges.starts[state]; edge < edges.starts[state + 1]; ++edge) {
        int32_t& rank = rank_to[edges.targets[edge]];
        if (rank < 0) {
          rank = targets.size();
          targets.push_back(edges.targets[edge]);
        }
        members[rank].push_back(edges.classes[edge]);
      }
      for (size_t rank = 0; rank < targets.size(); ++rank) {
        ranked[rank].push_back({state, label_of(members[rank]), targets[rank]});
        members[rank].clear();
        rank_to[targets[rank]] = -1;
      }
      targets.clear();
    }
    for (const std::vector<Arc>& some : ranked) all.insert(all.end(), some.begin(), some.end());
  }

  // Every state's first arc, then every second one, and so on. Then a sum by state does not wait for its last term.
  std::vector<Arc> all;

  // The classes come first, and then the sets.
  int label_count() const { return classes_ + sets_.size(); }

  // Gives each set the sum of its classes' weights.
  void sum_sets(double* weights) const {
    for (const auto& [members, label] : sets_) {
      double sum = 0;
      for (const int32_t member : members) sum += weights[member];
      weights[label] = sum;
    }
  }

  // Adds each set's number to those of its classes.
  void pass_to_classes(double* numbers) const {
    for (const auto& [members, label] : sets_)
      for (const int32_t member : members) numbers[member] += numbers[label];
  }

 private:
  const int classes_;
  std::map<std::vector<int32_t>, int32_t> sets_;

  int32_t label_of(const std::vector<int32_t>& members) {
    return members.size() == 1 ? members[0] : sets_.try_emplace(members, label_count()).first->second;
  }
};

}  // namespace mdm::cpu
