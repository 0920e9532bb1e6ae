#include "cuda/tiles.cuh"
#include "residual_bias/kernel.h"
#include "residual_bias/sum.cuh"

namespace fusezoo::cuda {
namespace {

// A float32 sum that carries its rounding errors along, and so is rounded once. Most GPUs would
// take 64 times as long to add in double.
struct CompensatedSum {
  // Knuth's two-sum.
  __device__ __forceinline__ CompensatedSum plus(float term) const {
    const float total = high + term, share = total - high;
    return {total, low + ((high - (total - share)) + (term - share))};
  }

  float high, low;
};

// alpha as the sum of two floats. Where they cannot hold it, `high` is not finite.
struct SplitAlpha {
  __device__ explicit SplitAlpha(double alpha)
      : whole(alpha), high(alpha == 0 || fabs(alpha) > 0x1p-64 ? alpha : NAN), low(alpha - high) {}

  __device__ __forceinline__ CompensatedSum times(float r) const {
    const float product = rounded_product(high, r);
    return {product, mul_add(low, r, exact_mul_add(high, r, -product))};
  }

  double whole;
  float high, low;
};

template <class T, class S>
struct SumForward {
  using C = ComputeType<S>;
  static constexpr int N = kSpanLength<S>, kLength = N, kSums = 0, kRowsInFlight = 2;
  using Values = Pack<C, N>;
  static constexpr bool kCompensated = std::is_same_v<T, float>;
  using Factor = std::conditional_t<kCompensated, SplitAlpha, C>;
  struct Parameters {
    Values bias;
    Factor alpha;
  };
  struct Loaded {
    Packed<T, N> x;
    Packed<S, N> r;
  };

  __device__ Parameters parameters(Span<N> columns) const {
    return {bias.read(columns), Factor(args.alpha.get())};
  }
  template <class At>
  __device__ Loaded load(At span) const {
    return {span.template read<T>(args.input), span.template read<S>(args.residual)};
  }
  template <class At>
  __device__ void apply(At span, Loaded in, const Parameters& with, Values*) const {
    span.template write<S>(args.output.data, sum(in.x.values(), in.r.values(), with));
  }

  static __device__ __forceinline__ Values sum(Values x, Values r, const Parameters& with) {
    if constexpr (kCompensated) {
      return finite_or<C, N>(
          [&](int i) {
            const CompensatedSum total = with.alpha.times(r[i]).plus(x[i]).plus(with.bias[i]);
            return total.high + total.low;
          },
          [&](int i) {
            return residual_sum<false, false, double>(x[i], with.bias[i], 1, with.alpha.whole,
                                                      r[i]);
          });
    } else {
      return sum_span<false>(x, with.bias, 0, C{}, with.alpha, r);
    }
  }

  ResidualBiasForward args;
  Parameter<S> bias;
};

template <class T, bool kLearnsAlpha>
struct SumBackward {
  using C = ComputeType<T>;
  static constexpr int N = kSpanLength<T>, kLength = N;
  static constexpr int kSums = kLearnsAlpha ? 2 : 1, kRowsInFlight = kLearnsAlpha ? 2 : 4;
  using Values = Pack<C, N>;
  struct Loaded {
    Packed<T, N> dy, r;
  };

  __device__ C parameters(Span<N>) const { return args.alpha.get(); }
  template <class At>
  __device__ Loaded load(At span) const {
    return {span.template read<T>(args.grad_output),
            span.template read<T>(kLearnsAlpha ? args.residual : ConstRows{})};
  }
  template <class At>
  __device__ void apply(At span, Loaded in, C alpha, Values* sums) const {
    const Values r = in.r.values();
    Values dy = in.dy.values();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      add_term(sums[0], i, dy[i]);
      if constexpr (kLearnsAlpha) add_term(sums[1], i, dy[i] * r[i]);
      dy[i] *= alpha;
    }
    span.template write<T>(args.grad_residual.data, dy);
  }

  ResidualBiasBackward args;
};

}  // namespace

void residual_bias_forward(Context& context, const ResidualBiasForward& args) {
  dispatch_residual(args.input.dtype, args.residual.dtype, [&](auto branch, auto stream) {
    using S = decltype(stream);
    const auto bias = as_parameter<S, kSpanLength<S>>(context, args.bias, args.residual.dtype,
                                                      args.rows, args.width);
    launch_tiles(context, SumForward<decltype(branch), S>{args, bias}, args.rows, args.width,
                 args.bias.data || args.input.gap || args.residual.gap);
  });
}

void residual_bias_backward(Context& context, const ResidualBiasBackward& args) {
  const bool keep_rows = args.grad_bias.data || args.grad_alpha.data || args.grad_output.gap;
  dispatch_float(args.grad_output.dtype, [&](auto type) {
    dispatch_bool(args.grad_alpha.data, [&](auto learns) {
      launch_tiles(context, SumBackward<decltype(type), decltype(learns)::value>{args}, args.rows,
                   args.width, keep_rows, {args.grad_bias, args.grad_alpha});
    });
  });
}

}  // namespace fusezoo::cuda
