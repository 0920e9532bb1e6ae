#include "bias_gelu/kernel.h"
#include "cuda/tiles.cuh"
// After the scalar operations, which it uses.
#include "bias_gelu/gelu.h"

namespace fusezoo::cuda {
namespace {

template <class T, bool kTanh>
struct GeluForward {
  using C = ComputeType<T>;
  static constexpr int N = kSpanLength<T>, kLength = N, kSums = 0, kRowsInFlight = 3;
  using Values = Pack<C, N>;

  __device__ Values parameters(Span<N> columns) const { return bias.read(columns); }
  template <class At>
  __device__ Packed<T, N> load(At span) const {
    return span.template read<T>(args.input);
  }
  template <class At>
  __device__ void apply(At span, Packed<T, N> x, Values shift, Values*) const {
    Values y = x.values();
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = Gelu<T, kTanh, C>(y[i] + shift[i]).value();
    span.template write<T>(args.output.data, y);
  }

  BiasGeluForward args;
  Parameter<T> bias;
};

template <class T, bool kTanh>
struct GeluBackward {
  using C = ComputeType<T>;
  static constexpr int N = kSpanLength<T>, kLength = N, kSums = 1, kRowsInFlight = 2;
  using Values = Pack<C, N>;
  struct Loaded {
    Packed<T, N> x, dy;
  };

  __device__ Values parameters(Span<N> columns) const { return bias.read(columns); }
  template <class At>
  __device__ Loaded load(At span) const {
    return {span.template read<T>(args.input), span.template read<T>(args.grad_output)};
  }
  template <class At>
  __device__ void apply(At span, Loaded in, Values shift, Values* sums) const {
    const Values x = in.x.values();
    Values dx = in.dy.values();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      dx[i] *= Gelu<T, kTanh, C>(x[i] + shift[i]).slope();
      add_term(sums[0], i, dx[i]);
    }
    span.template write<T>(args.grad_input.data, dx);
  }

  BiasGeluBackward args;
  Parameter<T> bias;
};

template <template <class, bool> class Op, class Args>
void run(Context& context, const Args& args, bool gaps, Array grad_bias) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    const auto bias = as_parameter<T, kSpanLength<T>>(context, args.bias, args.input.dtype,
                                                      args.rows, args.width);
    dispatch_bool(args.tanh_form, [&](auto tanh_form) {
      launch_tiles(context, Op<T, decltype(tanh_form)::value>{args, bias}, args.rows, args.width,
                   gaps || args.bias.data, {grad_bias});
    });
  });
}

}  // namespace

void bias_gelu_forward(Context& context, const BiasGeluForward& args) {
  run<GeluForward>(context, args, args.input.gap, {});
}

void bias_gelu_backward(Context& context, const BiasGeluBackward& args) {
  run<GeluBackward>(context, args, args.input.gap || args.grad_output.gap, args.grad_bias);
}

}  // namespace fusezoo::cuda
