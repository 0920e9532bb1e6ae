// Rows of any width: one pass sums along each row, and a second goes down the columns.
#include "cuda/tiles.cuh"
#include "norm/backward.cuh"

namespace fusezoo::cuda {
namespace {

template <class S, int N>
__global__ void __launch_bounds__(kMostRowThreads)
    summarize_rows(NormBackward args, Weight<S> weight, FastGradient<ComputeType<S>>* fast_rows,
                   SlowGradient* slow_rows) {
  using Fast = FastGradient<ComputeType<S>>;

  const int64_t row = blockIdx.x;
  const RowSpans<N, int64_t> spans(args.norm, row);
  Fast fast(args, row);
  Sums<double, Fast::kTerms> sums = {};
#pragma unroll 2
  for (int64_t pack = 0; spans.column(pack) < spans.width; ++pack) {
    const Span<N> span = spans.elements(pack);
    auto terms = fast.terms(span.template read<S>(args.input.data),
                            span.template read<S>(args.grad_output.data),
                            weight.read(spans.columns(pack)), true);
#pragma unroll
    for (int k = 0; k < Fast::kTerms; ++k) sums[k] += terms[k];
  }
  fast.complete(row_sum(sums), args.norm);
  if (threadIdx.x == 0) fast_rows[row] = fast;
  if (fast.trusted || threadIdx.x >= kWarpSize) return;
  const SlowGradient slow = slow_gradient(args, weight, row);
  if (threadIdx.x == 0) slow_rows[row] = slow;
}

template <class Op>
struct WideGradients : Op {
  using typename Op::C;
  using typename Op::Values;
  static constexpr int kRowsInFlight = 2;

  __device__ Values parameters(Span<Op::kPack> columns) const { return this->weight.read(columns); }
  __device__ void apply(int64_t row, Span<Op::kPack> span, const typename Op::Loaded& in, Values w,
                        Values* sums) const {
    const FastGradient<C> fast = fast_rows[row];
    if (fast.trusted) return this->deliver(fast, span, in, w, sums);
    this->deliver(SlowGradient(slow_rows[row]), span, in, w, sums);
  }

  FastGradient<C>* fast_rows;
  SlowGradient* slow_rows;
};

}  // namespace

template <bool kResidual>
void wide_backward(Context& context, const ResidualNormBackward& args) {
  const NormBackward& of_sum = args.of_sum;
  const int64_t rows = of_sum.norm.rows, width = of_sum.norm.width;
  with_span_gradients<kResidual>(context, args, [&](const auto& op) {
    using Op = std::decay_t<decltype(op)>;
    using Fast = FastGradient<typename Op::C>;
    auto* fast_rows = static_cast<Fast*>(context.scratch(rows * sizeof(Fast)));
    auto* slow_rows = static_cast<SlowGradient*>(context.scratch(rows * sizeof(SlowGradient)));
    launch(context, summarize_rows<typename Op::Stored, Op::kPack>, rows, kMostRowThreads, 0,
           of_sum, op.weight, fast_rows, slow_rows);
    launch_tiles(context, WideGradients<Op>{op, fast_rows, slow_rows}, {rows, width, rows * width},
                 {of_sum.grad_weight, of_sum.grad_norm_bias, args.grad_bias});
  });
}

template void wide_backward<false>(Context&, const ResidualNormBackward&);
template void wide_backward<true>(Context&, const ResidualNormBackward&);

}  // namespace fusezoo::cuda
