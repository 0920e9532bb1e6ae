// Reductions over the threads that share a row: part of a warp, a warp, or several warps.
// Every thread gets the result, with the same bits, and the order of the additions is fixed.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

namespace fusezoo::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Keeps a NaN from either side, which fmax would drop.
struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

// Several numbers that are summed together, and so share their barriers.
template <typename T, int N>
struct Sums {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ friend Sums operator+(Sums a, Sums b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a.values[i] += b.values[i];
    return a;
  }
};

// The thread's number within its block, in the order that forms warps.
__device__ __forceinline__ int thread_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

// The shuffle mask of the `Lanes` neighbouring lanes that this thread is among.
template <int Lanes>
__device__ __forceinline__ unsigned group_mask() {
  static_assert(Lanes >= 1 && Lanes <= kWarpSize && (Lanes & (Lanes - 1)) == 0);
  if constexpr (Lanes == kWarpSize) {
    return kFullWarp;
  } else {
    return ((1u << Lanes) - 1) << (thread_rank() & (kWarpSize - Lanes));
  }
}

// Moves a struct between lanes by applying `shuffle` to each of its 32-bit words.
template <typename T, typename Shuffle>
__device__ __forceinline__ T shuffle_words(T value, Shuffle shuffle) {
  static_assert(sizeof(T) % sizeof(unsigned) == 0);
  unsigned words[sizeof(T) / sizeof(unsigned)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / sizeof(unsigned)); ++i) words[i] = shuffle(words[i]);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Reduces over each run of `Lanes` neighbouring lanes with a commutative `combine`. Every lane in
// `mask` must call it. The default lets groups branch apart; where a whole warp is known to call,
// kFullWarp saves the hardware a check.
template <int Lanes = kWarpSize, typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine,
                                         unsigned mask = group_mask<Lanes>()) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, shuffle_words(value, [=](unsigned word) {
                      return __shfl_xor_sync(mask, word, distance);
                    }));
  }
  return value;
}

// Reduces over each run of `Threads` neighbouring threads, a power of two up to the block's size.
// Past one warp it has barriers, so every thread of the block must call it. Calls may follow each
// other with nothing between them.
template <int Threads, typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  if constexpr (Threads <= kWarpSize) {
    return warp_reduce<Threads>(value, combine);
  } else {
    constexpr int kWarps = Threads / kWarpSize;
    static_assert(kWarps <= kWarpSize && (Threads & (Threads - 1)) == 0);
    __shared__ T partials[kWarpSize];
    const int warp = thread_rank() / kWarpSize, lane = thread_rank() % kWarpSize;
    value = warp_reduce(value, combine);
    if (lane == 0) partials[warp] = value;
    __syncthreads();
    value = partials[warp / kWarps * kWarps + lane % kWarps];
    __syncthreads();  // Or a fast warp's next call would overwrite a partial not yet read.
    return warp_reduce<kWarps>(value, combine, kFullWarp);
  }
}

}  // namespace fusezoo::cuda
