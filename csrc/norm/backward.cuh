// One pass over the rows gives every gradient and the column sums. A block keeps to its columns
// while it walks down the rows, and asks the cache for each row while it works on the one before.
#pragma once

#include "norm/gradients.cuh"

namespace fusezoo::cuda {

// A block this large leaves each thread 128 registers, enough for these elements and their sums.
constexpr int kMostRowThreads = 512;
template <class C>
constexpr int kHeldElements = 64 / sizeof(C);

// A row too wide for a block is summed first by a kernel of its own, and then cut into tiles.
template <class C>
struct RowSummary {
  FastGradient<C> fast;
  SlowGradient slow;
};

template <class Operands, class C = typename Operands::C>
__global__ void __launch_bounds__(kMostRowThreads, 2)
    summarize_rows(Operands operands, RowSummary<C>* summaries) {
  using Fast = FastGradient<C>;
  const int64_t row = blockIdx.x;
  const RowSpans<Operands::kLength, true, int64_t> spans(operands.args.norm, row);
  Fast fast(operands.args, row);
  Sums<double, Fast::kTerms> sums = {};
#pragma unroll 1
  for (int64_t index = 0; spans.column(index) < spans.width; ++index) {
    const auto in = operands.load(spans.elements(index));
    operands.template prefetch<1>(spans, index + 2);
    Sums<C, Fast::kTerms> terms = {};
    fast.add_terms(terms, spans.elements(index), in.x.values(), in.dy.values(),
                   operands.weight.read(spans.columns(index)));
#pragma unroll
    for (int k = 0; k < Fast::kTerms; ++k) sums[k] += terms[k];
  }
  fast.complete(row_sum(sums, 0), operands.args.norm);
  if (threadIdx.x == 0) summaries[row].fast = fast;
  if (fast.trusted || threadIdx.x >= kWarpSize) return;
  const SlowGradient slow = operands.slow_gradient(row);
  if (threadIdx.x == 0) summaries[row].slow = slow;
}

// The row that a block's team `y` takes at `step`. Ragged rows are a whole grid apart, so that
// they all start alike.
template <bool kRagged>
__device__ __forceinline__ int64_t row_at(int step, int y) {
  return kRagged ? (int64_t{step} * blockDim.y + y) * gridDim.x + blockIdx.x
                 : (int64_t{step} * gridDim.x + blockIdx.x) * blockDim.y + y;
}

// Takes the rows that the fast path left, a bit a step in `left`, over the columns [first, end).
// It comes after the block has stored its sums, so that its doubles can have their registers.
template <bool kRagged, class Op, class C>
__device__ __forceinline__ void rescue_rows(const Op& op, uint64_t left, int64_t first, int64_t end,
                                            const RowSummary<C>* summaries,
                                            const PartialSums<C>& partial) {
  __shared__ SlowGradient slow[kSharedBlock];
  __shared__ bool is_left[kSharedBlock];
  const Norm& norm = op.norm.args.norm;
  for (int step = 0; __syncthreads_or(left != 0); ++step, left >>= 1) {
    if (threadIdx.x == 0) is_left[threadIdx.y] = left & 1;
    if (left & 1 && threadIdx.x < kWarpSize) {
      const int64_t row = row_at<kRagged>(step, threadIdx.y);
      const SlowGradient found = summaries ? summaries[row].slow : op.norm.slow_gradient(row);
      if (threadIdx.x == 0) slow[threadIdx.y] = found;
    }
    if (!__syncthreads_or(left & 1)) continue;
    for (int64_t i = first + thread_rank(); i < end; i += blockDim.x * blockDim.y) {
      double totals[Op::kSums] = {};
      for (int y = 0; y < int(blockDim.y); ++y) {
        if (!is_left[y]) continue;
        const Span<1> element = element_at(norm, row_at<kRagged>(step, y), i);
        Pack<C, 1> terms[Op::kSums] = {};
        op.deliver(slow[y], element, Span<1>(i, true), op.norm.load(element), terms);
#pragma unroll
        for (int sum = 0; sum < Op::kSums; ++sum) totals[sum] += terms[sum][0];
      }
#pragma unroll
      for (int sum = 0; sum < Op::kSums; ++sum) {
        if (partial.rows[sum]) partial.rows[sum][blockIdx.x * norm.width + i] += totals[sum];
      }
    }
  }
}

template <class Op, bool kRagged, bool kWide, class C = typename Op::C>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    differentiate_rows(Op op, int steps, const RowSummary<C>* summaries, PartialSums<C> partial) {
  using Operands = typename Op::Operands;
  using Fast = FastGradient<C>;
  using Index = std::conditional_t<kWide, int64_t, int>;
  constexpr int N = Operands::kLength, K = kHeldElements<C> / N;
  using Spans = RowSpans<N, kRagged, Index>;
  const NormBackward& args = op.norm.args;
  const Index tile = kWide ? (Index(blockIdx.z) * gridDim.y + blockIdx.y) * K : 0;
  Pack<C, N> sums[K][Op::kSums] = {};
  uint64_t left = 0;
  static_assert(kMostRowsPerThread <= 64);

  for (int step = 0; step < steps; ++step) {
    const Spans spans(args.norm, row_at<kRagged>(step, threadIdx.y));
    typename Operands::template Loaded<N> held[K];
#pragma unroll
    for (int k = 0; k < K && !kWide; ++k) held[k] = op.norm.load(spans.elements(k));
    Fast fast = !kWide ? Fast(args, spans.row) : spans.width ? summaries[spans.row].fast : Fast();
    const Spans next(args.norm, row_at<kRagged>(step + 1, threadIdx.y));
    op.template prefetch<K>(next, tile);
    if (!kWide) Fast::prefetch(args, next.row);

    if constexpr (!kWide) {
      Sums<C, Fast::kTerms> terms = {};
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (!spans.columns(k).present()) continue;
        Sums<C, Fast::kTerms> own = {};
        fast.add_terms(own, spans.elements(k), held[k].x.values(), held[k].dy.values(),
                       op.norm.weight.read(spans.columns(k)));
        terms = terms + own;
      }
      fast.complete(row_sum(terms, step), args.norm);
    }
    if (spans.row >= args.norm.rows) continue;
    if (!fast.trusted) {
      left |= uint64_t{1} << step;
      continue;
    }
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (!spans.columns(tile + k).present()) continue;
      if (kWide) held[k] = op.norm.load(spans.elements(tile + k));
      op.deliver(fast, spans.elements(tile + k), spans.columns(tile + k), held[k], sums[k]);
    }
  }

  // A block's row of partial sums starts as its rows of the input do.
  __shared__ C shared[kSharedBlock * N];
  const Spans spans(args.norm, blockIdx.x);
#pragma unroll
  for (int k = 0; k < K; ++k) {
#pragma unroll
    for (int sum = 0; sum < Op::kSums; ++sum) {
      partial.store(sum, spans.elements(tile + k), sums[k][sum], shared);
    }
  }
  const int64_t first = int64_t{tile} * blockDim.x * N - spans.lead;
  rescue_rows<kRagged>(op, left, greater(first, 0),
                       lesser(first + K * blockDim.x * N, args.norm.width),
                       kWide ? summaries : nullptr, partial);
}

template <class Op>
void differentiate(Context& context, const Op& op, Array grad_bias) {
  using C = typename Op::C;
  constexpr int N = Op::Operands::kLength, K = kHeldElements<C> / N;
  const NormBackward& args = op.norm.args;
  const Norm& norm = args.norm;
  const int64_t spans = spans_of_row<N>(norm.width), tiles = ceil_div(spans, kMostRowThreads * K);
  const Extent block = row_block(ceil_div(spans, tiles), K, kMostRowThreads);

  RowSummary<C>* summaries = nullptr;
  if (tiles > 1) {
    summaries = static_cast<RowSummary<C>*>(context.scratch(norm.rows * sizeof(RowSummary<C>)));
    launch(context, summarize_rows<typename Op::Operands>, norm.rows, kMostRowThreads, 0, op.norm,
           summaries);
  }
  const int resident = kMostRowThreads / (block.x * block.y);
  const int wanted_steps = rows_per_thread(context, ceil_div(norm.rows, block.y) * tiles, resident);
  const int64_t parts = lesser(
      round_up(ceil_div(norm.rows, block.y * wanted_steps), row_period<N>(norm.width)), norm.rows);
  const int steps = parts ? ceil_div(norm.rows, parts * block.y) : 0;
  const PartialSums<C> partial(context, {args.grad_weight, args.grad_norm_bias, grad_bias},
                               parts * norm.width);
  const auto kernel = tiles > 1        ? differentiate_rows<Op, true, true>
                      : norm.width % N ? differentiate_rows<Op, true, false>
                                       : differentiate_rows<Op, false, false>;
  const Extent grid(parts, lesser(tiles, kMaxGridYZ), ceil_div(tiles, kMaxGridYZ));
  launch(context, kernel, grid, block, 0, op, steps, summaries, partial);
  finish(context, partial, parts, norm.width);
}

template <bool kResidual>
void backward(Context& context, const ResidualNormBackward& args) {
  const NormBackward& of_sum = args.of_sum;
  if (of_sum.norm.width == 0) return;
  const auto run = [&](auto branch, auto stream, auto output) {
    using S = decltype(stream);
    using Y = decltype(output);
    using C = ComputeType<S>;
    const auto weight =
        Weight<S>::template of<kSpanLength<Y>>(context, of_sum.norm, of_sum.input.dtype);
    const SpanGradients<decltype(branch), S, Y, kResidual> op{
        {of_sum, weight},      args.grad_sum,      args.keep,
        args.grad_branch.data, C(args.keep.scale), C(args.alpha)};
    differentiate(context, op, args.grad_bias);
  };
  dispatch_norm<kResidual>(args.grad_branch.dtype, of_sum.input.dtype, of_sum.grad_output.dtype,
                           run);
}

}  // namespace fusezoo::cuda
