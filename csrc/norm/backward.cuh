// The backward arithmetic of one span, which narrow and wide rows share.
#pragma once

#include "cuda/column_sums.cuh"
#include "dropout/factors.cuh"
#include "norm/row_threads.cuh"

namespace fusezoo::cuda {

// The fast counterpart of SlowGradient.
template <class C>
struct FastGradient {
  // With g = dy * weight and u the normalized row, still off by the mean's rounding.
  enum { kGU, kGG, kG, kU, kTerms };

  __device__ FastGradient(const NormBackward& args, int64_t row) {
    const C* statistics = static_cast<const C*>(args.statistics);
    if (row >= args.norm.rows) return;
    reciprocal = statistics[row];
    if (!args.norm.rms) mean = statistics[args.norm.rows + row];
  }

  template <class S, int N>
  __device__ __forceinline__ Sums<C, kTerms> terms(Pack<S, N> x, Pack<S, N> dy, Pack<C, N> weight,
                                                   bool present) const {
    Sums<C, kTerms> sums = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C u = present ? (convert<C>(x[i]) - mean) * reciprocal : 0;
      const C g = rounded_product(convert<C>(dy[i]), weight[i]);
      sums[kGU] = mul_add(g, u, sums[kGU]);
      sums[kGG] = mul_add(g, g, sums[kGG]);
      sums[kG] += g;
      sums[kU] += u;
    }
    return sums;
  }

  // Takes the row's sums of terms. While the squares are finite, nothing can overflow on the way
  // to a finite result.
  template <class Total>
  __device__ __forceinline__ void complete(Sums<Total, kTerms> sums, const Norm& norm) {
    const Total count = norm.width;
    drift = norm.rms ? 0 : sums[kU] / count;
    mean_g = norm.rms ? 0 : sums[kG] / count;
    projection = sums[kGU] / count - drift * mean_g;
    trusted = reciprocal >= 0 && all_finite(sums[kGG]);
  }

  __device__ C normalized(C x) const { return mul_add(x - mean, reciprocal, -drift); }
  __device__ C gradient(C x, C g) const {
    return mul_add(normalized(x), -projection, g - mean_g) * reciprocal;
  }

  C reciprocal = 0, mean = 0, drift, mean_g, projection;
  bool trusted;
};

template <class S>
__device__ __forceinline__ SlowGradient slow_gradient(const NormBackward& args,
                                                      const Weight<S>& weight, int64_t row) {
  const S* x = static_cast<const S*>(args.input.data) + row * args.norm.width;
  const S* dy = static_cast<const S*>(args.grad_output.data) + row * args.norm.width;
  return SlowGradient(
      WarpTeam(), args.norm, [&](int64_t i) { return convert<double>(x[i]); },
      [&](int64_t i) { return convert<double>(dy[i]) * weight.read(Span<1>{i, true})[0]; });
}

// T is the branch's type and S the sum's. A plain norm has no residual, and T = S.
template <class T, class S, bool kResidual, int N>
struct SpanGradients {
  using Stored = S;
  using C = ComputeType<S>;
  static constexpr int kPack = N, kSums = kResidual ? 3 : 2;
  // A third input and a third column sum leave registers for no more than 8 elements.
  static constexpr int kHeld = kResidual ? 8 : kHeldElements<S, N>;
  using Values = Pack<C, kPack>;
  struct Loaded {
    Pack<S, kPack> x, dy, through_sum;
    uint32_t bits;
  };

  __device__ Loaded load(Span<kPack> span) const {
    return {span.template read<S>(args.of_sum.input.data),
            span.template read<S>(args.of_sum.grad_output.data),
            span.template read<S>(kResidual ? args.grad_sum.data : nullptr),
            kResidual ? keep_bits(args.keep, span) : 0};
  }

  // Writes the span's gradients, and adds it to the sums for weight, norm bias and bias.
  template <class Row>
  __device__ __forceinline__ void deliver(const Row& row, Span<kPack> span, const Loaded& in,
                                          Values w, Values* sums) const {
    using Wide = decltype(row.normalized(0));
    Values dx;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const C x = convert<C>(in.x[i]), dy = convert<C>(in.dy[i]);
      add_term(sums[0], i, C(dy * row.normalized(x)));
      add_term(sums[1], i, dy);
      // The product is rounded as it was in the mean, so that a uniform gradient cancels exactly.
      dx[i] = row.gradient(x, rounded_product(Wide{dy}, Wide{w[i]}));
    }
    if constexpr (kResidual) {
      Values branch;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        dx[i] += convert<C>(in.through_sum[i]);
        branch[i] = dx[i] * keep_factor(in.bits, i, scale);
        add_term(sums[2], i, branch[i]);
        dx[i] *= alpha;
      }
      span.template write<T>(args.grad_branch.data, branch);
    }
    span.template write<S>(args.of_sum.grad_input.data, dx);
  }

  ResidualNormBackward args;
  Weight<S> weight;
  C scale, alpha;
};

// Calls `body` with the SpanGradients that suit `args`.
template <bool kResidual, class Body>
void with_span_gradients(Context& context, const ResidualNormBackward& args, const Body& body) {
  const NormBackward& of_sum = args.of_sum;
  const auto prepare = [&](auto branch, auto stream) {
    using T = decltype(branch);
    using S = decltype(stream);
    using C = ComputeType<S>;
    const Weight<S> weight(context, of_sum.norm, of_sum.input.dtype);
    const bool aligned =

        all_aligned(of_sum.input.data, of_sum.grad_output.data, of_sum.grad_input.data,
                    args.grad_sum.data, args.grad_branch.data, weight.stored.data);
    dispatch_span<T>(aligned, of_sum.norm.width, [&](auto n) {
      body(SpanGradients<T, S, kResidual, n>{args, weight, C(args.keep.scale), C(args.alpha)});
    });
  };
  if constexpr (kResidual) {
    dispatch_residual(args.grad_branch.dtype, of_sum.input.dtype, prepare);
  } else {
    dispatch_float(of_sum.input.dtype, [&](auto type) { prepare(type, type); });
  }
}

// For rows that do not fit in registers.
template <bool kResidual>
void wide_backward(Context& context, const ResidualNormBackward& args);

}  // namespace fusezoo::cuda
