// The kernel of every elementwise op. A thread keeps to a few columns, so its parameters and
// column sums stay in registers while it walks down the rows.
//
// An Op has:
//   C, kPack, kSums, kRowsInFlight       compute type, span length, column sums, loads ahead
//   parameters(columns)                  what it needs of its columns
//   load(span)                           the reads of one span
//   apply(row, span, loaded, parameters, sums)
#pragma once

#include "cuda/column_sums.cuh"

namespace fusezoo::cuda {

constexpr int kTileThreads = 256;

template <class Op>
constexpr int kRowsAhead = Op::kRowsInFlight * (Op::kPack == 1 ? 2 : 1);

struct Matrix {
  // An op without parameters need not care where rows end, so narrow ones cost it nothing.
  static Matrix of(int64_t rows, int64_t width, bool has_parameters) {
    constexpr int64_t kWidth = 2048;
    const int64_t numel = rows * width;
    return has_parameters ? Matrix{rows, width, numel}
                          : Matrix{ceil_div(numel, kWidth), kWidth, numel};
  }

  // What a span's length must divide.
  int64_t granule() const { return width | numel; }

  int64_t rows, width, numel;
};

template <class Op>
__global__ void __launch_bounds__(kTileThreads, 1)  // Without the 1, ptxas spills to fit more.
    map_tiles(Op op, Matrix matrix, int thread_rows, unsigned column_tiles,
              PartialSums<typename Op::C> partial) {
  using C = typename Op::C;
  constexpr int N = Op::kPack, kAhead = kRowsAhead<Op>;
  const int64_t part = blockIdx.x / column_tiles;
  const int64_t column = (int64_t{blockIdx.x % column_tiles} * blockDim.x + threadIdx.x) * N;
  const int64_t end = lesser((part + 1) * thread_rows * blockDim.y, matrix.rows);
  const auto span_of = [&](int64_t row) {
    const int64_t offset = row * matrix.width + column;
    return Span<N>{offset, column < matrix.width && row < end && offset < matrix.numel};
  };

  const auto parameters = op.parameters(Span<N>{column, column < matrix.width});
  Pack<C, N> sums[Op::kSums + 1] = {};
  for (int64_t row = part * thread_rows * blockDim.y + threadIdx.y; row < end;
       row += kAhead * blockDim.y) {
    decltype(op.load(span_of(0))) loaded[kAhead];
#pragma unroll
    for (int k = 0; k < kAhead; ++k) loaded[k] = op.load(span_of(row + k * blockDim.y));
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
      const Span<N> span = span_of(row + k * blockDim.y);
      if (span.present) op.apply(row + k * blockDim.y, span, loaded[k], parameters, sums);
    }
  }
  if constexpr (Op::kSums > 0) {
    __shared__ C shared[kTileThreads * N];
#pragma unroll
    for (int k = 0; k < Op::kSums; ++k) partial.store(k, part, column, sums[k], shared);
  }
}

// Runs `op` over the matrix, and writes its column sums to those of `outputs` that are wanted.
template <class Op, int kOutputs = 1>
void launch_tiles(Context& context, const Op& op, Matrix matrix,
                  const Array (&outputs)[kOutputs] = {Array{}}) {
  if (matrix.width == 0) return;

  const int64_t packs = ceil_div(matrix.width, Op::kPack);
  // A warp covers 32 neighbouring spans, or several narrow rows.
  int lanes = 1;
  while (lanes < 32 && lanes < packs) lanes *= 2;
  const int block_rows = kTileThreads / lanes;
  const int64_t column_tiles = ceil_div(packs, lanes);
  // Ops without sums take many short blocks, which balance best.
  const int thread_rows =
      Op::kSums == 0
          ? 2 * kRowsAhead<Op>
          : rows_per_thread(context, ceil_div(matrix.rows, block_rows) * column_tiles, 8);
  const int64_t parts = ceil_div(matrix.rows, int64_t{block_rows} * thread_rows);
  const PartialSums<typename Op::C> partial(context, outputs, parts, matrix.width);
  launch(context, map_tiles<Op>, parts * column_tiles, {lanes, block_rows}, 0, op, matrix,
         thread_rows, static_cast<unsigned>(column_tiles), partial);
  if constexpr (Op::kSums > 0) finish(context, partial);
}

}  // namespace fusezoo::cuda
