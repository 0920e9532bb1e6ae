#include "bias_gelu/kernel.h"
#include "bias_gelu/shortcut.h"
#include "cpu/bundle.h"
#include "cpu/rows.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class T, bool kTanh>
void forward(Context& context, const BiasGeluForward& args) {
  using C = ComputeType<T>;
  const auto activate = [&](int64_t offset, int64_t count, const C* bias) {
    const T* input = static_cast<const T*>(args.input.data) + offset;
    T* output = static_cast<T*>(args.output.data) + offset;
    map_bundles<C>(
        count,
        [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
          prefetch_ahead(input + i);
          return load<C>(input + i, lanes) + load<C>(bias + i, lanes);
        },
        [](auto x) FUSEZOO_LAMBDA { return gelu<T, kTanh, false>(x); },
        [&](int64_t i, auto lanes, Vec<C> y) FUSEZOO_LAMBDA {
          prefetch_ahead(output + i);
          store(output + i, y, lanes);
        });
  };
  parallel_runs<C>(context, args.rows, args.width, args.bias, activate);
}

template <class T, bool kTanh>
void backward(Context& context, const BiasGeluBackward& args) {
  using C = ComputeType<T>;
  const auto differentiate = [&](int64_t offset, int64_t count, const C* bias,
                                 ColumnSums<C> sums = {}) {
    const T* input = static_cast<const T*>(args.input.data) + offset;
    const T* grad_output = static_cast<const T*>(args.grad_output.data) + offset;
    T* grad_input = static_cast<T*>(args.grad_input.data) + offset;
    map_bundles<C>(
        count,
        [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
          prefetch_ahead(input + i);
          return load<C>(input + i, lanes) + load<C>(bias + i, lanes);
        },
        [](auto x) FUSEZOO_LAMBDA { return gelu<T, kTanh, true>(x); },
        [&](int64_t i, auto lanes, Vec<C> slope) FUSEZOO_LAMBDA {
          prefetch_ahead(grad_output + i);
          prefetch_ahead(grad_input + i);
          const Vec<C> dx = load<C>(grad_output + i, lanes) * slope;
          store(grad_input + i, dx, lanes);
          if (sums.data) sums.add(0, i, dx, lanes);
        });
  };
  if (!args.grad_bias.data) {
    return parallel_runs<C>(context, args.rows, args.width, args.bias, differentiate);
  }
  const C* bias = as_compute<C>(context, args.bias, args.width);
  sum_columns<C>(context, args.rows, args.width, {args.grad_bias},
                 [&](int64_t row, int64_t end, ColumnSums<C> sums) {
                   for (; row < end; ++row) differentiate(row * args.width, args.width, bias, sums);
                 });
}

}  // namespace

void bias_gelu_forward(Context& context, const BiasGeluForward& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    args.tanh_form ? forward<T, true>(context, args) : forward<T, false>(context, args);
  });
}

void bias_gelu_backward(Context& context, const BiasGeluBackward& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    args.tanh_form ? backward<T, true>(context, args) : backward<T, false>(context, args);
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
