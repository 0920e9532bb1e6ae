// How threads share rows: blockDim.x threads a row, blockDim.y rows a block.
#pragma once

#include "cuda/parameter.cuh"
#include "cuda/reduce.cuh"
#include "cuda/scalar.cuh"
#include "norm/statistics.h"

namespace fusezoo::cuda {

constexpr int kSharedBlock = 256;  // the threads of a block that holds several rows

// The most spans that a row touches. Unless all rows start on a boundary, some touch one more.
template <int N>
int64_t spans_of_row(int64_t width) {
  return ceil_div(width + N - N / row_period<N>(width), N);
}

// As few threads as hold a row: part of a warp, or whole warps. Narrow rows share a block.
inline Extent row_block(int64_t spans, int held_spans, int most_threads) {
  // Eight spans are a cache line.
  const int64_t needed = greater(ceil_div(spans, held_spans), lesser(spans, 8));
  int64_t threads = 1;
  while (threads < needed && threads < kWarpSize) threads *= 2;
  if (needed > kWarpSize) threads = lesser(round_up(needed, kWarpSize), most_threads);
  return {threads, greater(1, kSharedBlock / threads)};
}

// Calls body(branch, stream, output) with values of the three types. A 16-bit stream may have a
// float32 output. Without kResidual, the branch is the stream.
template <bool kResidual, class Body>
void dispatch_norm(DType branch, DType stream, DType output, const Body& body) {
  const auto with_output = [&](auto t, auto s) {
    if constexpr (sizeof(s) == 2) {
      if (output != stream) return body(t, s, float{});
    }
    body(t, s, s);
  };
  if constexpr (kResidual) {
    dispatch_residual(branch, stream, with_output);
  } else {
    dispatch_float(stream, [&](auto s) { with_output(s, s); });
  }
}

// The threads of a row that are in this warp. They run the slow path without a barrier, so other
// rows need not know; in a row of several warps, each does all of it.
struct WarpTeam {
  __device__ WarpTeam()
      : size(lesser(blockDim.x, kWarpSize)),
        rank(threadIdx.x & (size - 1)),
        mask(size == kWarpSize ? kFullWarp
                               : ((1u << size) - 1) << (thread_rank() & (kWarpSize - size))) {}

  template <class Combine>
  __device__ __forceinline__ double reduce(double value, Combine combine) const {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(mask, value, distance));
    }
    return value;
  }
  __device__ double sum(double value) const { return reduce(value, Sum{}); }
  __device__ double max(double value) const { return reduce(value, Max{}); }

  int size, rank;
  unsigned mask;
};

// Sums over each run of `lanes` lanes, rounded up to a power of two. The whole warp must call it.
template <class Value>
__device__ __forceinline__ Value sum_lanes(Value value, unsigned lanes) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    value = value + shuffle_words(value, [=](unsigned word) {
              return __shfl_xor_sync(kFullWarp, word, distance);
            });
  }
  return value;
}

// Sums over the threads of each row. The whole block must call it. Calls take `turn`s at two
// buffers, so that a fast warp cannot overwrite a partial sum that a slow one has yet to read.
template <class Value>
__device__ __forceinline__ Value row_sum(Value value, int turn) {
  value = sum_lanes(value, blockDim.x);
  if (blockDim.x <= kWarpSize) return value;
  __shared__ Value partials[2][kWarpSize];
  const unsigned warps = blockDim.x / kWarpSize;
  Value* of_row = partials[turn & 1] + threadIdx.y * warps;
  if (threadIdx.x % kWarpSize == 0) of_row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const unsigned warp = threadIdx.x & (kFullWarp >> __clz(warps - 1));
  return sum_lanes(warp < warps ? of_row[warp] : Value{}, warps);
}

// threadIdx.x, read anew each time, or nvcc would keep every offset made from it in a register.
__device__ __forceinline__ int thread_in_row() {
  int thread = threadIdx.x;
#if defined(__CUDA_ARCH__)
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
#endif
  return thread;
}

// A thread's view of one row. A row past the last has no elements, and still meets each barrier.
// Spans are aligned in memory, so under kRagged a row's first one may start before the row does.
// Index counts columns: int saves registers where the row is known to be short.
template <int N, bool kRagged, class Index>
struct RowSpans {
  __device__ RowSpans(const Norm& norm, int64_t row)
      : row(row),
        start(row * norm.width),
        parameter_start(kRagged ? (row & (row_period<N>(norm.width) - 1)) * norm.width : 0),
        width(row < norm.rows ? norm.width : 0),
        lead(kRagged && width ? start & (N - 1) : 0) {}

  __device__ Index column(Index span) const {
    return (span * int(blockDim.x) + thread_in_row()) * N - lead;
  }
  // Where the span's parameters are.
  __device__ Span<N> columns(Index span) const {
    return {parameter_start + column(span), column(span) < width};
  }
  __device__ Span<N, kRagged> elements(Index span) const {
    return {start + column(span), row, column(span), width};
  }

  // The row's threads together ask the cache for kSpans spans each, from span `first` on. Each
  // takes a run of its own, whose addresses nvcc cannot keep in registers for the loads to come.
  template <class T, int kSpans>
  __device__ __forceinline__ void prefetch(const ConstRows& array, Index first) const {
    constexpr int kSector = 32 / sizeof(T);
    if (!array.data) return;
    const Index begin = (first * int(blockDim.x) + thread_in_row() * kSpans) * N;
    const T* elements = static_cast<const T*>(array.data) + row * array.gap + start + begin;
#pragma unroll
    for (int i = 0; i < kSpans * N; i += kSector) {
      if (begin + i < width) prefetch_to_l2(elements + i);
    }
  }
  template <int kSpans>
  __device__ __forceinline__ void prefetch(const KeepMask& keep, Index first) const {
    const Index begin = (first * int(blockDim.x) + thread_in_row() * kSpans) * N;
    if (keep.words && begin < width) prefetch_to_l2(keep.words + ((start + begin) >> 5));
  }

  int64_t row, start;
  Index parameter_start, width;
  int lead;
};

// The slow paths take one element at a time.
__device__ __forceinline__ Span<1> element_at(const Norm& norm, int64_t row, int64_t column) {
  return {row * norm.width + column, row, 0, 1};
}

// weight_offset + weight, or 1 without a weight.
template <class T>
struct Weight {
  using C = ComputeType<T>;

  template <int N>
  static Weight of(Context& context, const Norm& norm, DType dtype) {
    return {as_parameter<T, N>(context, norm.weight, dtype, norm.rows, norm.width),
            C(norm.weight.data ? norm.weight_offset : 1)};
  }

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
