#include "bias_gelu/kernel.h"
#include "cuda/tiles.cuh"
// After the scalar operations, which it uses.
#include "bias_gelu/gelu.h"

namespace fusezoo::cuda {
namespace {

template <class T, bool kTanh, int N>
struct GeluForward {
  using C = ComputeType<T>;
  static constexpr int kPack = N, kSums = 0, kRowsInFlight = 2;
  using Values = Pack<C, N>;

  __device__ Values parameters(Span<N> columns) const { return bias.read(columns); }
  __device__ Pack<T, N> load(Span<N> span) const { return span.template read<T>(args.input.data); }
  __device__ void apply(int64_t, Span<N> span, Pack<T, N> x, Values shift, Values*) const {
    Values y = convert<C>(x);
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = Gelu<T, kTanh, C>(y[i] + shift[i]).value();
    span.template write<T>(args.output.data, y);
  }

  BiasGeluForward args;
  Parameter<T> bias;
};

template <class T, bool kTanh, int N>
struct GeluBackward {
  using C = ComputeType<T>;
  static constexpr int kPack = N, kSums = 1, kRowsInFlight = 2;
  using Values = Pack<C, N>;
  struct Loaded {
    Pack<T, N> x, dy;
  };

  __device__ Values parameters(Span<N> columns) const { return bias.read(columns); }
  __device__ Loaded load(Span<N> span) const {
    return {span.template read<T>(args.input.data), span.template read<T>(args.grad_output.data)};
  }
  __device__ void apply(int64_t, Span<N> span, Loaded in, Values shift, Values* sums) const {
    Values dx = convert<C>(in.dy);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      dx[i] *= Gelu<T, kTanh, C>(convert<C>(in.x[i]) + shift[i]).slope();
      add_term(sums[0], i, dx[i]);
    }
    span.template write<T>(args.grad_input.data, dx);
  }

  BiasGeluBackward args;
  Parameter<T> bias;
};

template <template <class, bool, int> class Op, class Args>
void run(Context& context, const Args& args, bool aligned, Array grad_bias) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    const auto bias = as_parameter<T>(context, args.bias, args.input.dtype, args.width);
    const Matrix matrix = Matrix::of(args.rows, args.width, args.bias.data);
    dispatch_span<T>(aligned && all_aligned(bias.data), matrix.granule(), [&](auto n) {
      args.tanh_form ? launch_tiles(context, Op<T, true, n>{args, bias}, matrix, {grad_bias})
                     : launch_tiles(context, Op<T, false, n>{args, bias}, matrix, {grad_bias});
    });
  });
}

}  // namespace

void bias_gelu_forward(Context& context, const BiasGeluForward& args) {
  run<GeluForward>(context, args, all_aligned(args.input.data, args.output.data), {});
}

void bias_gelu_backward(Context& context, const BiasGeluBackward& args) {
  const bool aligned = all_aligned(args.input.data, args.grad_output.data, args.grad_input.data);
  run<GeluBackward>(context, args, aligned, args.grad_bias);
}

}  // namespace fusezoo::cuda
