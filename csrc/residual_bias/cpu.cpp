#include "cpu/rows.h"
#include "residual_bias/kernel.h"
#include "residual_bias/sum.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class T, class S>
void forward(Context& context, const ResidualBiasForward& args) {
  // Three float32 terms need double if their sum is to be rounded once.
  using C = std::conditional_t<sizeof(T) == 2, float, double>;
  const auto add = [&](int64_t offset, int64_t count, const C* bias) {
    const T* input = static_cast<const T*>(args.input.data) + offset;
    const S* residual = static_cast<const S*>(args.residual.data) + offset;
    S* output = static_cast<S*>(args.output.data) + offset;
    const Vec<C> alpha = splat<C>(args.alpha.get());
    for_each_vector<C>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      prefetch_ahead(input + i);
      prefetch_ahead(residual + i);
      prefetch_ahead(output + i);
      const Vec<C> sum =
          residual_sum<false, sizeof(T) != 4>(load<C>(input + i, lanes), load<C>(bias + i, lanes),
                                              Vec<C>{}, alpha, load<C>(residual + i, lanes));
      store(output + i, sum, lanes);
    });
  };
  parallel_runs<C>(context, args.rows, args.width, args.bias, add);
}

template <class T>
void backward(Context& context, const ResidualBiasBackward& args) {
  using C = ComputeType<T>;
  const auto visit = [&](int64_t first, int64_t end, ColumnSums<C> sums) {
    const T* grad = static_cast<const T*>(args.grad_output.data);
    const T* residual = static_cast<const T*>(args.residual.data);
    T* grad_residual = static_cast<T*>(args.grad_residual.data);
    const Vec<C> alpha = splat<C>(args.alpha.get());
    for (int64_t offset = first * args.width; offset < end * args.width; offset += args.width) {
      for_each_vector<C>(args.width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
        prefetch_ahead(grad + offset + i);
        const Vec<C> dy = load<C>(grad + offset + i, lanes);
        sums.add(0, i, dy, lanes);
        if (residual) sums.add(1, i, dy * load<C>(residual + offset + i, lanes), lanes);
        if (!grad_residual) return;
        prefetch_ahead(grad_residual + offset + i);
        store(grad_residual + offset + i, dy * alpha, lanes);
      });
    }
  };
  sum_columns<C>(context, args.rows, args.width, {args.grad_bias, args.grad_alpha}, visit);
}

}  // namespace

void residual_bias_forward(Context& context, const ResidualBiasForward& args) {
  dispatch_residual(args.input.dtype, args.residual.dtype, [&](auto branch, auto stream) {
    forward<decltype(branch), decltype(stream)>(context, args);
  });
}

void residual_bias_backward(Context& context, const ResidualBiasBackward& args) {
  dispatch_float(args.grad_output.dtype,
                 [&](auto type) { backward<decltype(type)>(context, args); });
}

}  // namespace fusezoo::FUSEZOO_TARGET
