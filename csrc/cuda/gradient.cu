// Writes the gradient of `log_prob`. A warp reads a tile as every kernel does, and lays its weights out in shared
// memory. From there they go out in 16-byte stores, whatever the alignment of the gradient's row.
#include "cuda/launch.cuh"
#include "cuda/weigher.cuh"

namespace mdm::cuda {

constexpr int kGradientThreads = 128, kGradientWarps = kGradientThreads / kLanes;
template <class Real>
constexpr int kGradientBlocks = sizeof(Real) == 4 ? 4 : 3;
// A row's curve costs as much as a tile does, so a warp takes several.
constexpr int kLongestGradientSpan = 8;

MDM_INLINE int staging_bytes(Format format) { return kTile * element_bytes(format); }

// One warp's tile of the gradient, in the format of the rows.
class Staging {
 public:
  MDM_DEVICE explicit Staging(Format format)
      : format_(format),
        bytes_(element_bytes(format)),
        memory_(dynamic_shared<char>() + warp_in_block() * staging_bytes(format)) {}

  // Real is double only if the format is.
  template <class Real>
  MDM_DEVICE void put_group(int offset, const Real (&w)[kGroup]) const {
    uint4* const vectors = reinterpret_cast<uint4*>(memory_ + offset * bytes_);
    if constexpr (sizeof(Real) == 8) {
#pragma unroll
      for (int k = 0; k < kGroup; ++k) reinterpret_cast<double*>(vectors)[k] = w[k];
    } else if (format_ == Format::kFloat32) {
      const auto bits = [&](int k) { return bit_cast<uint32_t>(w[k]); };
      vectors[0] = {bits(0), bits(1), bits(2), bits(3)};
      vectors[1] = {bits(4), bits(5), bits(6), bits(7)};
    } else if (format_ == Format::kFloat16) {
      const auto pair = [&](int k) { return pack_float16(w[k], w[k + 1]); };
      vectors[0] = {pair(0), pair(2), pair(4), pair(6)};
    } else {
      const auto pair = [&](int k) { return pack_bfloat16(w[k], w[k + 1]); };
      vectors[0] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // This lane's groups.
  MDM_DEVICE void clear() const {
    for (int offset = lane() * kGroup; offset < kTile; offset += kStripe) {
      for (int v = 0; v < bytes_ / 2; ++v) reinterpret_cast<uint4*>(memory_ + offset * bytes_)[v] = {0, 0, 0, 0};
    }
  }

  MDM_DEVICE void put(int offset, double weight) const {
    const float rounded = static_cast<float>(weight);
    if (format_ == Format::kFloat64) {
      reinterpret_cast<double*>(memory_)[offset] = weight;
    } else if (format_ == Format::kFloat32) {
      reinterpret_cast<float*>(memory_)[offset] = rounded;
    } else {
      const uint32_t pair = format_ == Format::kFloat16 ? pack_float16(rounded, 0) : pack_bfloat16(rounded, 0);
      reinterpret_cast<uint16_t*>(memory_)[offset] = static_cast<uint16_t>(pair);
    }
  }

  // Called by all lanes, after they have put the weights of these tokens.
  MDM_DEVICE void write(char* destination, int tokens) const {
    __syncwarp();
    const int size = tokens * bytes_;
    const int skew = -reinterpret_cast<uintptr_t>(destination) % 16;  // Fault site: weight_skew
    const int head = min(skew, size), vectors = (size - head) / 16, tail = head + 16 * vectors;
    const uint4* const staged = reinterpret_cast<const uint4*>(memory_);
#pragma unroll 4
    for (int v = lane(); v < vectors; v += kLanes) {
      uint4 vector = staged[v];
      if (skew) {
        const uint4 next = staged[v + 1];
        uint32_t wide[] = {vector.x, vector.y, vector.z, vector.w, next.x, next.y, next.z, next.w}, words[4];
        shift_words<2>(wide, skew, words);
        vector = {words[0], words[1], words[2], words[3]};
      }
      __stcs(reinterpret_cast<uint4*>(destination + head) + v, vector);
    }
    // Half of the lanes take the bytes before the first whole vector, and half those after the last.
    const int byte = lane() < 16 ? lane() : tail + lane() - 16;
    const bool exists = byte < (lane() < 16 ? head : size);  // Fault site: weight_exists
    if (exists) destination[byte] = memory_[byte];
    __syncwarp();
  }

 private:
  const Format format_;
  const int bytes_;
  char* const memory_;
};

// A curve in the precision of its row's values.
template <class Real>
class Slope {
 public:
  MDM_DEVICE Slope(const Curve& curve, Format format)
      : exact_(sizeof(Real) == 8 && format == Format::kFloat64),
        top_(curve.top),
        cutoff_(curve.cutoff),
        height_(curve.height),
        rate_(fmin((exact_ ? 1 : kLog2E) / curve.temperature, sizeof(Real) == 4 ? FLT_MAX : DBL_MAX)) {}

  MDM_DEVICE void put_group(const Staging& staging, int offset, const Real (&x)[kGroup]) const {
    if (exact_) {
      put_as<double>(staging, offset, x, [](Real gap) { return library_exp(gap); });
    } else {
      put_as<float>(staging, offset, x, [](Real gap) { return approximate_exp2(static_cast<float>(gap)); });
    }
  }

 private:
  template <class Weight, class Exponential>
  MDM_DEVICE void put_as(const Staging& staging, int offset, const Real (&x)[kGroup], Exponential exponential) const {
    const Weight height = static_cast<Weight>(height_);
    Weight w[kGroup];
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      const Weight weight = exponential((x[k] - top_) * rate_);
      w[k] = x[k] >= cutoff_ && weight > 0 ? weight * height : 0;  // Not 0 times a height that is not finite.
    }
    staging.put_group(offset, w);
  }

  const bool exact_;
  const Real top_, cutoff_, height_, rate_;
};

template <class Real>
MDM_DEVICE void gradient_span(const Gradient& call, int64_t n, int from, int to) {
  const Rows& rows = call.draw.rows;
  const Curve curve = call.curve(n);
  const Staging staging(rows.format);
  const auto finish = [&](int index) {
    const int first = index * kTile, given = curve.given - first;
    if (given >= 0 && given < kTile && given / kGroup % kLanes == lane()) staging.put(given, curve.at_given);
    staging.write(call.weights_of(n) + int64_t{first} * element_bytes(rows.format),
                  min(rows.vocabulary - first, kTile));
  };
  if (curve.flat) {
    for (int index = from; index < to; ++index) {
      staging.clear();
      finish(index);
    }
    return;
  }
  const Row row(call.draw, n);
  const Slope<Real> slope(curve, rows.format);
#pragma unroll 1
  for (int index = from; index < to; ++index) {
    if (index + 1 < to) row.prefetch_tile<Real>((index + 1) * kTile);
    Tile<Real>(row, index).for_each_group([&](const Real(&x)[kGroup], int first) {
      slope.put_group(staging, first - index * kTile, x);
    });
    finish(index);
  }
}

template <class Real>
__global__ void __launch_bounds__(kGradientThreads, kGradientBlocks<Real>)
    gradient_kernel(const Gradient call, int span) {
  const int tiles = tiles_in(call.draw.rows.vocabulary), spans = (tiles + span - 1) / span;
  for (int64_t item = warp_in_grid(); item < call.draw.rows.size * spans; item += warps_in_grid()) {
    const int from = item % spans * span;
    gradient_span<Real>(call, item / spans, from, min(from + span, tiles));
  }
}

namespace {

template <class Real>
void launch_gradient(const Queue& queue, const Gradient& call) {
  const Rows& rows = call.draw.rows;
  const int64_t tiles = tiles_in(rows.vocabulary);
  const int64_t warps = queue.multiprocessors * kGradientBlocks<Real> * kGradientWarps;
  const int64_t wanted = std::min<int64_t>(divide_up(rows.size * tiles, warps), kLongestGradientSpan);
  const int span = divide_up(tiles, divide_up(tiles, wanted));
  const int64_t blocks = divide_up(rows.size * divide_up(tiles, span), kGradientWarps);
  const Shape shape{blocks, kGradientThreads, kGradientBlocks<Real>, kGradientWarps * staging_bytes(rows.format)};
  launch(queue, shape, gradient_kernel<Real>, call, span);
}

}  // namespace

void run(const Queue& queue, const Gradient& call, char*) {
  enter(queue);
  (has_wide_values(call.draw.rows) ? launch_gradient<double> : launch_gradient<float>)(queue, call);
}

}  // namespace mdm::cuda
