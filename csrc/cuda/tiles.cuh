// The kernel of every elementwise op. A thread keeps to a few columns, so its parameters and
// column sums stay in registers while it walks down the rows.
//
// An Op has:
//   C, kLength, kSums, kRowsInFlight     compute type, span length, column sums, loads ahead
//   parameters(columns)                  what it needs of its columns
//   load(span)                           the reads of one span
//   apply(span, loaded, parameters, sums)
#pragma once

#include "cuda/column_sums.cuh"
#include "cuda/parameter.cuh"

namespace fusezoo::cuda {

constexpr int kTileThreads = 256;

// The input as rows that are a whole number of spans, and `rest` more elements.
struct Tiling {
  // Rows of an odd width are taken several at a time. Where neither columns nor gaps matter, any
  // width will do, so narrow rows cost nothing.
  template <int N>
  static Tiling of(int64_t rows, int64_t width, bool keep_rows) {
    const int64_t numel = rows * width;
    const int copies = lesser(row_period<N>(width), greater(rows, 1));
    const int64_t joined = keep_rows ? round_up(copies * width, N) : 2048;
    return {numel / joined, joined, numel % joined, copies};
  }

  int64_t rows, width, rest;
  int copies;  // of the input's rows in each of these
};

// Four blocks of float32 work fit a multiprocessor, which takes 64 registers a thread.
template <class Op>
__global__ void __launch_bounds__(kTileThreads, sizeof(typename Op::C) == 4 ? 4 : 2)
    map_tiles(Op op, Tiling tiling, int thread_rows, unsigned column_tiles,
              PartialSums<typename Op::C> partial) {
  using C = typename Op::C;
  constexpr int N = Op::kLength, kAhead = Op::kRowsInFlight;
  const int64_t part = blockIdx.x / column_tiles;
  const int64_t column = (int64_t{blockIdx.x % column_tiles} * blockDim.x + threadIdx.x) * N;
  const int64_t first = part * thread_rows * blockDim.y;
  const int block_rows = thread_rows * blockDim.y;
  const int64_t whole_rows = column < tiling.width ? tiling.rows + (column + N <= tiling.rest) : 0;
  const int end = greater(0, lesser(whole_rows - first, block_rows));
  const auto span_at = [&](int step) {
    return Span<N>((first + step) * tiling.width + column, first + step, step, end);
  };

  const auto parameters = op.parameters(Span<N>(column, column < tiling.width));
  Pack<C, N> sums[Op::kSums + 1] = {};
  for (int step = threadIdx.y; step < end; step += kAhead * blockDim.y) {
    decltype(op.load(span_at(0))) loaded[kAhead];
#pragma unroll
    for (int k = 0; k < kAhead; ++k) loaded[k] = op.load(span_at(step + k * blockDim.y));
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
      const Span<N> span = span_at(step + k * blockDim.y);
      if (span.present()) op.apply(span, loaded[k], parameters, sums);
    }
  }
  // The tensor's last few elements.
  if (column < tiling.rest && tiling.rest < column + N && threadIdx.y == 0 &&
      first + block_rows > tiling.rows) {
    const Span<N, true> span(tiling.rows * tiling.width + column, 0, column, tiling.rest);
    op.apply(span, op.load(span), parameters, sums);
  }
  if constexpr (Op::kSums > 0) {
    __shared__ C shared[kTileThreads * N];
#pragma unroll
    for (int k = 0; k < Op::kSums; ++k) {
      partial.store(k, Span<N>(part * tiling.width + column, column < tiling.width), sums[k],
                    shared);
    }
  }
}

// Runs `op` over the matrix, and writes its column sums to those of `outputs` that are wanted.
// `keep_rows` may be false if there are none of those, no parameters and no gaps between rows.
template <class Op, int kOutputs = 1>
void launch_tiles(Context& context, const Op& op, int64_t rows, int64_t width, bool keep_rows,
                  const Array (&outputs)[kOutputs] = {Array{}}) {
  if (width == 0) return;
  const Tiling tiling = Tiling::of<Op::kLength>(rows, width, keep_rows);
  const int64_t spans = tiling.width / Op::kLength, all_rows = tiling.rows + (tiling.rest > 0);
  // A warp covers 32 neighbouring spans, or several narrow rows.
  int lanes = 1;
  while (lanes < 32 && lanes < spans) lanes *= 2;
  const int block_rows = kTileThreads / lanes;
  const int64_t column_tiles = ceil_div(spans, lanes);
  bool sums = false;
  for (const Array& output : outputs) sums |= output.data != nullptr;
  // Without sums, many short blocks balance best.
  const int thread_rows =
      sums ? rows_per_thread(context, ceil_div(all_rows, block_rows) * column_tiles, 8)
           : 2 * Op::kRowsInFlight;
  const int64_t parts = ceil_div(all_rows, int64_t{block_rows} * thread_rows);
  const PartialSums<typename Op::C> partial(context, outputs, parts * tiling.width);
  launch(context, map_tiles<Op>, parts * column_tiles, {lanes, block_rows}, 0, op, tiling,
         thread_rows, static_cast<unsigned>(column_tiles), partial);
  if constexpr (Op::kSums > 0) finish(context, partial, parts * tiling.copies, width);
}

}  // namespace fusezoo::cuda
