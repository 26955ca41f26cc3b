// A tile is 1,024 tokens of one row, shared among the lanes of one warp: four stripes, with one group of each for a
// lane. Code that is written once for any tile serves both the float32 pass and the float64 one.
#pragma once

#include <type_traits>

#include "cuda/row.cuh"

namespace mdm::cuda {

constexpr int kStripes = 4;
constexpr int kTile = kStripes * kStripe;

MDM_INLINE int tiles_in(int vocabulary) { return (vocabulary + kTile - 1) / kTile; }

// Held in registers. A whole warp must make one together.
template <class Value>
class HeldTile {
 public:
  using Real = Value;

  MDM_DEVICE HeldTile(const Row& row, int index) : first_(index * kTile + lane() * kGroup) { row.read(first_, x_); }

  // Calls visit(values, first token) on this lane's groups, in order.
  template <class Visit>
  MDM_DEVICE void for_each_group(Visit visit) const {
#pragma unroll
    for (int j = 0; j < kStripes; ++j) visit(x_[j], first_ + j * kStripe);
  }

  MDM_DEVICE void copy_lane_to(Real* values) const {
#pragma unroll
    for (int i = 0; i < kStripes * kGroup; ++i) values[i] = x_[i / kGroup][i % kGroup];
  }

  MDM_DEVICE void drop_below(Real cutoff, Real gone) {
    fill(x_, [&](int j, int k) { return x_[j][k] < cutoff ? gone : x_[j][k]; });
  }

  MDM_DEVICE void drop_token(int token, Real gone) {
    fill(x_, [&](int j, int k) { return token - first_ == j * kStripe + k ? gone : x_[j][k]; });
  }

 private:
  int first_;
  Real x_[kStripes][kGroup];
};

// Read again, from cache, at each visit. Float64 arithmetic hides that cost, and is too long to unroll 32 times.
// Stored is a type that holds the row's values exactly.
template <class Stored>
class LazyTile {
 public:
  using Real = double;

  MDM_DEVICE LazyTile(const Row& row, int index)
      : row_(sizeof(Stored) == 8 ? row.between(index * kTile, min((index + 1) * kTile, row.vocabulary())) : row),
        first_(index * kTile + lane() * kGroup) {
    row.prefetch_tile<Stored>(index * kTile);
  }

  template <class Visit>
  MDM_DEVICE void for_each_group(Visit visit) const {
#pragma unroll 1
    for (int first = first_; first < first_ + kTile; first += kStripe) {
      Stored own[1][kGroup];
      row_.read(first, own);
      double x[1][kGroup];
      fill(x, [&](int, int k) { return own[0][k] < cutoff_ || first + k == dropped_ ? gone_ : own[0][k]; });
      visit(x[0], first);
    }
  }

  MDM_DEVICE void drop_below(double cutoff, float gone) { cutoff_ = cutoff, gone_ = gone; }
  MDM_DEVICE void drop_token(int token, float gone) { dropped_ = token, gone_ = gone; }

 private:
  const Row row_;
  int first_, dropped_ = -1;
  double cutoff_ = -kInfinity, gone_ = 0;
};

template <class Real>
using Tile = std::conditional_t<sizeof(Real) == 4, HeldTile<float>, LazyTile<double>>;

// The largest of this lane's values, or +inf if any makes the row invalid.
template <class AnyTile, class Real = typename AnyTile::Real>
MDM_DEVICE Real lane_top(const AnyTile& tile) {
  Real top = -kInfinity;
  // Float64 has no maximum that keeps a NaN, but one comparison finds it in either of two values.
  bool has_nan = false;
  const auto larger = [](Real a, Real b) { return sizeof(Real) == 4 ? max_or_nan(a, b) : a > b ? a : b; };
  tile.for_each_group([&](const Real(&x)[kGroup], int) {
    const Real left = larger(larger(x[0], x[1]), larger(x[2], x[3]));
    const Real right = larger(larger(x[4], x[5]), larger(x[6], x[7]));
    top = larger(top, larger(left, right));
    if constexpr (sizeof(Real) == 8) {
#pragma unroll
      for (int k = 0; k < kGroup; k += 2) has_nan |= !(x[k] > x[k + 1] || x[k] <= x[k + 1]);
    }
  });
  return top < kInfinity && !has_nan ? top : kInfinity;
}

// The tile's second largest value, which is its top if that occurs twice. It is either another lane's top, or in the
// lane that holds the top. That lane deals its values out through shared memory, one to each lane.
template <class Real>
MDM_DEVICE Real find_runner_up(const HeldTile<Real>& tile, Real own_top, Real top) {
  const auto is_first_top = [&](Real x) { return lane() == lowest_bit(__ballot_sync(kAllLanes, x == top)); };
  Real* const dealt = reinterpret_cast<Real*>(unreserved_shared<Real>()) + threadIdx.x / kLanes * kLanes;
  const bool holds_top = is_first_top(own_top);
  if (holds_top) tile.copy_lane_to(dealt);
  __syncwarp();
  const Real own = dealt[lane()];
  __syncwarp();
  const Real beside_top = is_first_top(own) ? -kInfinity : own;  // Fault site: beside_top
  return team_max(fmax(beside_top, holds_top ? -kInfinity : own_top));
}

// Whether a row or a tile with this top has something to draw, and nothing invalid.
template <class Real>
MDM_DEVICE bool is_drawable(Real top, const SamplingParams& params) {
  return top > nothing(params) && top < kInfinity;
}

// The lowest token of the tile that has this value.
template <class AnyTile, class Real>
MDM_DEVICE int find(const AnyTile& tile, Real value) {
  int token = kNoToken;
  tile.for_each_group([&](const Real(&x)[kGroup], int first) {
#pragma unroll
    for (int k = 0; k < kGroup; ++k) token = x[k] == value ? min(token, first + k) : token;
  });
  return team_min(token);
}

}  // namespace mdm::cuda
