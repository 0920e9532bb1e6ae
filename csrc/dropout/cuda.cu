#include "cuda/tiles.cuh"
#include "dropout/factors.cuh"
#include "dropout/philox.h"

namespace fusezoo::cuda {
namespace {

constexpr int kMaskThreads = 256;

struct WordOps {
  static constexpr int kDraws = 1;

  static __device__ void multiply(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) {
    const uint64_t product = uint64_t{a} * b;
    high = product >> 32;
    low = product;
  }
  static __device__ bool any(uint32_t bits) { return bits != 0; }
};

__global__ void __launch_bounds__(kMaskThreads) draw_mask_words(DropoutMask args) {
  const int64_t index = int64_t{blockIdx.x} * kMaskThreads + threadIdx.x;
  if (index >= args.count) return;
  args.words[index] = keep_word<WordOps, uint32_t>(index, index >> 32, *args.seed, args.threshold);
}

template <class T>
struct ApplyMask {
  using C = ComputeType<T>;
  static constexpr int N = kSpanLength<T>, kLength = N, kSums = 0, kRowsInFlight = 4;
  struct Loaded {
    Packed<T, N> x;
    uint32_t bits;
  };

  __device__ C parameters(Span<N>) const { return args.keep.scale; }
  template <class At>
  __device__ Loaded load(At span) const {
    return {span.template read<T>(args.input), keep_bits(args.keep, span)};
  }
  template <class At>
  __device__ void apply(At span, Loaded in, C scale, Pack<C, N>*) const {
    Pack<C, N> y = in.x.values();
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] *= keep_factor(in.bits, i, scale);
    span.template write<T>(args.output.data, y);
  }

  DropoutApply args;
};

}  // namespace

void dropout_mask(Context& context, const DropoutMask& args) {
  launch(context, draw_mask_words, ceil_div(args.count, kMaskThreads), kMaskThreads, 0, args);
}

void dropout_apply(Context& context, const DropoutApply& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    launch_tiles(context, ApplyMask<decltype(type)>{args}, args.rows, args.width, args.input.gap);
  });
}

}  // namespace fusezoo::cuda
