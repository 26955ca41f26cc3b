// The two ways to choose masks without looking at the logits: `Choice` and `CoinFlips` in mdm_kernels/_core/kernels.py.
#pragma once

#include "common/random.h"

namespace mdm {

struct Choice {
  const int64_t* x = nullptr;  // [batch, length].
  int64_t mask_id = 0;
  PerRow<int64_t> counts;
  int width = 0, batch = 0, length = 0;
  RngKeys keys;
  int64_t* places = nullptr;  // [batch, width].

  MDM_FIELDS(x, mask_id, counts, width, batch, length, keys, places)
};

enum class Remask : int { kNever, kCap, kRescale };

struct CoinFlips {
  int64_t* x = nullptr;  // [batch, length].
  int64_t mask_id = 0;
  const double *rate_t = nullptr, *rate_s = nullptr;  // [batch].
  Remask remask = Remask::kNever;
  double eta = 0;
  const bool* given = nullptr;
  int batch = 0, length = 0;
  RngKeys keys;
  int64_t* places = nullptr;  // [batch, length].

  struct Chances {
    double reveal, again;
  };

  // mdm_kernels/_core/chances.py, operation for operation.
  MDM_INLINE Chances chances(int sequence) const {
    const double t = rate_t[sequence], s = rate_s[sequence];
    const double bound = s > 0 ? fmin(s / (1 - t), 1.0) : 0;
    const double again = remask == Remask::kCap ? fmin(bound, eta) : eta * bound;
    return {t > 0 ? (t - s + product(again, 1 - t)) / t : 1, again};
  }

  MDM_INLINE void flip(uint32_t place, Chances chances) const {
    const bool masked = x[place] == mask_id;
    const bool may_be_masked = remask != Remask::kNever && !masked && x[place] >= 0 && !(given && given[place]);
    const double coin = masked || may_be_masked ? keys.at(place).uniform(kCoin, 0) : 0;
    places[place] = masked && coin < chances.reveal ? int64_t{place} : -1;
    if (may_be_masked && coin < chances.again) x[place] = mask_id;
  }

  MDM_FIELDS(x, mask_id, rate_t, rate_s, remask, eta, given, batch, length, keys, places)
};

}  // namespace mdm
