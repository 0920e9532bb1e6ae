// How threads share rows: blockDim.x threads a row, blockDim.y rows a block.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/scalar.cuh"
#include "cuda/span.cuh"
#include "norm/statistics.h"

namespace fusezoo::cuda {

constexpr int kMostRowThreads = 512;

// How many elements a thread holds in registers: fewer if they are doubles or come singly.
template <class S, int N>
constexpr int kHeldElements = N == 1 || sizeof(S) == 8 ? 8 : 16;

inline bool fits_in_registers(int64_t width, int held) { return width <= kMostRowThreads * held; }

// As few threads as hold a row: part of a warp, or whole warps. Narrow rows share a block.
inline Extent row_block(int64_t width, int held) {
  const int64_t needed = ceil_div(width, held);
  int64_t threads = 1;
  while (threads < needed && threads < kWarpSize) threads *= 2;
  if (needed > kWarpSize) threads = lesser(round_up(needed, kWarpSize), kMostRowThreads);
  return {threads, greater(1, 256 / threads)};
}

// The threads of a row that are in this warp. They run the slow path without a barrier, so other
// rows need not know; in a row of several warps, each does all of it.
struct WarpTeam {
  __device__ WarpTeam()
      : size(lesser(blockDim.x, kWarpSize)),
        rank(threadIdx.x & (size - 1)),
        mask(size == kWarpSize ? kFullWarp
                               : ((1u << size) - 1) << (thread_rank() & (kWarpSize - size))) {}

  template <class Value, class Combine>
  __device__ __forceinline__ Value reduce(Value value, Combine combine, unsigned lanes) const {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = combine(value, shuffle_words(value, [=](unsigned word) {
                        return __shfl_xor_sync(lanes, word, distance);
                      }));
    }
    return value;
  }
  __device__ double sum(double value) const { return reduce(value, Sum{}, mask); }
  __device__ double max(double value) const { return reduce(value, Max{}, mask); }

  int size, rank;
  unsigned mask;
};

// Sums over the threads of each row. The whole block must call it.
template <class Value>
__device__ __forceinline__ Value row_sum(Value value) {
  value = WarpTeam().reduce(value, Sum{}, kFullWarp);
  if (blockDim.x <= kWarpSize) return value;
  __shared__ Value partials[kMostRowThreads / kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  Value* of_row = partials + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) of_row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_row[0];
  for (int warp = 1; warp < warps; ++warp) value = value + of_row[warp];
  __syncthreads();  // Or a fast warp's next call would overwrite a partial not yet read.
  return value;
}

// A thread's view of one row. A row past the last has no elements, and still meets each barrier.
// Index counts columns: int saves registers where the row is known to be short.
template <int N, class Index>
struct RowSpans {
  __device__ RowSpans(const Norm& norm, int64_t row)
      : start(row * norm.width), width(row < norm.rows ? norm.width : 0) {}

  __device__ Index column(Index span) const {
    return (span * int(blockDim.x) + int(threadIdx.x)) * N;
  }
  __device__ Span<N> columns(Index span) const { return {column(span), column(span) < width}; }
  __device__ Span<N> elements(Index span) const {
    return {start + column(span), column(span) < width};
  }

  int64_t start;
  Index width;
};

// weight_offset + weight, or 1 without a weight.
template <class T>
struct Weight {
  using C = ComputeType<T>;

  Weight(Context& context, const Norm& norm, DType dtype)
      : stored(as_parameter<T>(context, norm.weight, dtype, norm.width)),
        offset(norm.weight.data ? norm.weight_offset : 1) {}

  template <int N>
  __device__ __forceinline__ Pack<C, N> read(Span<N> columns) const {
    Pack<C, N> values = stored.read(columns);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += offset;
    return values;
  }

  Parameter<T> stored;
  C offset;
};

}  // namespace fusezoo::cuda
