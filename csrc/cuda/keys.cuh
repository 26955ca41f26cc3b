// Integers that stand for floats, in the same order. They can be binned, and compare fast where float64 is slow.
#pragma once

#include <type_traits>

#include "common/formats.h"
#include "cuda/warp.cuh"

namespace mdm::cuda {

// Numbers the values that a format can hold, in order. Zero and minus zero share a key.
template <class Real>
class Keys {
 public:
  using Key = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  using Distance = std::make_unsigned_t<Key>;

  // Bits of Real's mantissa that the format leaves at zero are shifted out, which saves passes.
  MDM_DEVICE explicit Keys(Format format)
      : spare_((sizeof(Real) == 4 ? 23 : 52) - (format == Format::kBFloat16  ? 7
                                                : format == Format::kFloat16 ? 10
                                                : format == Format::kFloat32 ? 23
                                                                             : 52)) {}

  MDM_DEVICE Key of(Real x) const {
    const Key magnitude = bit_cast<Key>(fabs(x)) >> spare_;
    return x < 0 ? -magnitude : magnitude;
  }

  MDM_DEVICE Key lowest_finite() const { return of(-kInfinity) + 1; }

  MDM_DEVICE Real value(Key key) const {
    const Real magnitude = bit_cast<Real>((key < 0 ? -key : key) << spare_);
    return key < 0 ? -magnitude : magnitude;
  }

 private:
  int spare_;
};

}  // namespace mdm::cuda
