// Rows that fit in registers: one pass gives every gradient and the column sums.
#include "norm/backward.cuh"

namespace fusezoo::cuda {
namespace {

template <class Op>
__global__ void __launch_bounds__(kMostRowThreads)
    differentiate_rows(Op op, int thread_rows, PartialSums<typename Op::C> partial) {
  using C = typename Op::C;
  constexpr int N = Op::kPack, K = Op::kHeld / N;
  const NormBackward& args = op.args.of_sum;
  Pack<C, N> sums[K][Op::kSums] = {};

  for (int step = 0; step < thread_rows; ++step) {
    const int64_t row = (int64_t{blockIdx.x} * thread_rows + step) * blockDim.y + threadIdx.y;
    const RowSpans<N, int> spans(args.norm, row);
    typename Op::Loaded held[K];
#pragma unroll
    for (int k = 0; k < K; ++k) held[k] = op.load(spans.elements(k));
    FastGradient<C> fast(args, row);
    Sums<C, FastGradient<C>::kTerms> terms = {};
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const Span<N> columns = spans.columns(k);
      terms = terms + fast.terms(held[k].x, held[k].dy, op.weight.read(columns), columns.present);
    }
    fast.complete(row_sum(terms), args.norm);
    if (row >= args.norm.rows) continue;

    if (fast.trusted) {
#pragma unroll
      for (int k = 0; k < K; ++k) {
        op.deliver(fast, spans.elements(k), held[k], op.weight.read(spans.columns(k)), sums[k]);
      }
    } else {
      // It reads the row again, so that its doubles can have the registers that held it.
      const SlowGradient slow = slow_gradient(args, op.weight, row);
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const Span<N> span = spans.elements(k);
        if (!span.present) continue;
        op.deliver(slow, span, op.load(span), op.weight.read(spans.columns(k)), sums[k]);
      }
    }
  }

  __shared__ C shared[256 * N];  // only blocks of up to 256 threads hold several rows
  const RowSpans<N, int> spans(args.norm, 0);
#pragma unroll
  for (int k = 0; k < K; ++k) {
#pragma unroll
    for (int sum = 0; sum < Op::kSums; ++sum) {
      partial.store(sum, blockIdx.x, spans.column(k), sums[k][sum], shared);
    }
  }
}

template <bool kResidual>
void backward(Context& context, const ResidualNormBackward& args) {
  const NormBackward& of_sum = args.of_sum;
  const Norm& norm = of_sum.norm;
  if (norm.width == 0) return;
  with_span_gradients<kResidual>(context, args, [&](const auto& op) {
    using Op = std::decay_t<decltype(op)>;

    if (!fits_in_registers(norm.width, Op::kHeld)) return wide_backward<kResidual>(context, args);
    const Extent block = row_block(norm.width, Op::kHeld);
    // The registers of a multiprocessor hold kMostRowThreads of these threads.
    const int thread_rows = rows_per_thread(context, ceil_div(norm.rows, block.y),
                                            kMostRowThreads / (block.x * block.y));
    const int64_t parts = ceil_div(norm.rows, block.y * thread_rows);
    const PartialSums<typename Op::C> partial(
        context, {of_sum.grad_weight, of_sum.grad_norm_bias, args.grad_bias}, parts, norm.width);
    launch(context, differentiate_rows<Op>, parts, block, 0, op, thread_rows, partial);
    finish(context, partial);
  });
}

}  // namespace

void norm_backward(Context& context, const NormBackward& args) {
  backward<false>(context, {args, {}, {}, 1, {}, {}});
}

void residual_norm_backward(Context& context, const ResidualNormBackward& args) {
  backward<true>(context, args);
}

}  // namespace fusezoo::cuda
