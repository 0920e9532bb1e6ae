// Sums down the columns without atomics: a thread adds a few rows in registers, a block writes one
// row of partial sums, and a second kernel adds those in double.
#pragma once

#include <utility>

#include "cuda/launch.cuh"
#include "cuda/scalar.cuh"
#include "cuda/span.cuh"

namespace fusezoo::cuda {

// No thread adds more rows than this, which bounds the rounding error.
constexpr int64_t kMostRowsPerThread = 64;
// Sums are carried scaled down, so that a block's 256 x 64 terms cannot overflow.
constexpr float kSumScale = 0x1p-14f;
constexpr int kMostColumnSums = 3;

// Enough rows for each thread that about `blocks_per_sm` blocks a multiprocessor do all the work.
inline int rows_per_thread(const Context& context, int64_t single_row_blocks, int blocks_per_sm) {
  const int64_t blocks = int64_t{multiprocessor_count(context)} * blocks_per_sm;
  const int64_t waves = greater(1, ceil_div(single_row_blocks, blocks * kMostRowsPerThread));
  return greater(1, ceil_div(single_row_blocks, blocks * waves));
}

template <class C, int N>
__device__ __forceinline__ void add_term(Pack<C, N>& sums, int i, C term) {
  sums[i] = mul_add(term, C{kSumScale}, sums[i]);
}

template <class C>
struct PartialSums {
  // Allocates `count` values for each output that is wanted.
  template <int kSums>
  PartialSums(Context& context, const Array (&wanted)[kSums], int64_t count) {
    count = round_up(count, kPackSize<C>);
    int64_t total = 0;
    for (const Array& output : wanted) total += output.data ? count : 0;
    C* memory = total ? static_cast<C*>(context.scratch(total * sizeof(C))) : nullptr;
    for (int k = 0; k < kSums; ++k) {
      outputs[k] = wanted[k];
      if (wanted[k].data) rows[k] = std::exchange(memory, memory + count);
    }
  }

  // Adds `sums` over threadIdx.y and stores them at `span`. The whole block must call it. `shared`
  // holds N values for each thread.
  template <class At, int N>
  __device__ __forceinline__ void store(int sum, At span, Pack<C, N> sums, C* shared) const {
    if (!rows[sum]) return;
    if (blockDim.y > 1) {
      const int threads = blockDim.x * blockDim.y;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        shared[i * threads + threadIdx.y * blockDim.x + threadIdx.x] = sums[i];
      }
      // A tree, for its rounding error.
      for (int step = 1; step < int(blockDim.y); step *= 2) {
        __syncthreads();
        if (threadIdx.y % (2 * step) != 0 || threadIdx.y + step >= blockDim.y) continue;
        C* own = shared + threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
        for (int i = 0; i < N; ++i)
          own[i * threads] = sums[i] += own[i * threads + step * blockDim.x];
      }
      __syncthreads();
    }
    if (threadIdx.y == 0) span.template write<C>(rows[sum], sums);
  }

  C* rows[kMostColumnSums] = {};
  Array outputs[kMostColumnSums];
};

constexpr int kFinishColumns = 16, kFinishRows = 32;

template <class C>
__global__ void __launch_bounds__(kFinishColumns* kFinishRows)
    finish_column_sums(PartialSums<C> partial, int64_t parts, int64_t width) {
  __shared__ double totals[kFinishRows][kFinishColumns];
  const int64_t column = int64_t{blockIdx.x} * kFinishColumns + threadIdx.x;
  const int sum = blockIdx.y;
  // Indexing by a variable would put the arguments on the stack.
  const C* rows = sum == 0 ? partial.rows[0] : sum == 1 ? partial.rows[1] : partial.rows[2];
  const Array output = sum == 0   ? partial.outputs[0]
                       : sum == 1 ? partial.outputs[1]
                                  : partial.outputs[2];
  if (!output.data) return;
  double total = 0;
  if (column < width) {
#pragma unroll 8
    for (int64_t part = threadIdx.y; part < parts; part += kFinishRows) {
      total += rows[part * width + column];
    }
  }
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
  for (int row = 1; row < kFinishRows; ++row) total += totals[row][threadIdx.x];
  store_as(output, column, total / kSumScale);
}

// Adds up the partial sums, taken as `parts` rows of `width`.
template <class C>
void finish(const Context& context, const PartialSums<C>& partial, int64_t parts, int64_t width) {
  int sums = kMostColumnSums;
  while (sums > 0 && !partial.outputs[sums - 1].data) --sums;
  launch(context, finish_column_sums<C>, {ceil_div(width, kFinishColumns), sums},
         {kFinishColumns, kFinishRows}, 0, partial, parts, width);
}

}  // namespace fusezoo::cuda
