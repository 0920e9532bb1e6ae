#include "cuda/tiles.cuh"
#include "residual_bias/kernel.h"
#include "residual_bias/sum.h"

namespace fusezoo::cuda {
namespace {

template <class T, class S, int N>
struct SumForward {
  using C = ComputeType<S>;
  using Wide = SumType<T>;
  static constexpr int kPack = N, kSums = 0, kRowsInFlight = 2;
  struct Parameters {
    Pack<Wide, N> bias;
    Wide alpha;
  };
  struct Loaded {
    Pack<T, N> x;
    Pack<S, N> r;
  };

  __device__ Parameters parameters(Span<N> columns) const {
    return {convert<Wide>(bias.read(columns)), static_cast<Wide>(args.alpha.get())};
  }
  __device__ Loaded load(Span<N> span) const {
    return {span.template read<T>(args.input.data), span.template read<S>(args.residual.data)};
  }
  __device__ void apply(int64_t, Span<N> span, Loaded in, const Parameters& with,
                        Pack<C, N>*) const {
    Pack<Wide, N> sum;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum[i] = residual_sum<false, sizeof(T) != 4>(convert<Wide>(in.x[i]), with.bias[i], Wide{},
                                                   with.alpha, convert<Wide>(in.r[i]));
    }
    span.template write<S>(args.output.data, sum);
  }

  ResidualBiasForward args;
  Parameter<S> bias;
};

template <class T, int N>
struct SumBackward {
  using C = ComputeType<T>;
  static constexpr int kPack = N, kSums = 2, kRowsInFlight = 4;
  struct Loaded {
    Pack<T, N> dy, r;
  };

  __device__ C parameters(Span<N>) const { return args.alpha.get(); }
  __device__ Loaded load(Span<N> span) const {
    return {span.template read<T>(args.grad_output.data),
            span.template read<T>(args.residual.data)};
  }
  __device__ void apply(int64_t, Span<N> span, Loaded in, C alpha, Pack<C, N>* sums) const {
    Pack<C, N> dy = convert<C>(in.dy);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      add_term(sums[0], i, dy[i]);
      add_term(sums[1], i, dy[i] * convert<C>(in.r[i]));
      dy[i] *= alpha;
    }
    span.template write<T>(args.grad_residual.data, dy);
  }

  ResidualBiasBackward args;
};

}  // namespace

void residual_bias_forward(Context& context, const ResidualBiasForward& args) {
  const Matrix matrix = Matrix::of(args.rows, args.width, args.bias.data);
  dispatch_residual(args.input.dtype, args.residual.dtype, [&](auto branch, auto stream) {
    using T = decltype(branch);
    using S = decltype(stream);
    const auto bias = as_parameter<S>(context, args.bias, args.residual.dtype, args.width);
    const bool aligned =
        all_aligned(args.input.data, args.residual.data, args.output.data, bias.data);
    dispatch_span<T>(aligned, matrix.granule(), [&](auto n) {
      launch_tiles(context, SumForward<T, S, n>{args, bias}, matrix);
    });
  });
}

void residual_bias_backward(Context& context, const ResidualBiasBackward& args) {
  const Matrix matrix =
      Matrix::of(args.rows, args.width, args.grad_bias.data || args.grad_alpha.data);
  const bool aligned =
      all_aligned(args.grad_output.data, args.residual.data, args.grad_residual.data);
  dispatch_float(args.grad_output.dtype, [&](auto type) {
    using T = decltype(type);
    dispatch_span<T>(aligned, matrix.granule(), [&](auto n) {
      launch_tiles(context, SumBackward<T, n>{args}, matrix, {args.grad_bias, args.grad_alpha});
    });
  });
}

}  // namespace fusezoo::cuda
