// The backward arithmetic of one row and of one span.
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

  FastGradient() = default;
  __device__ FastGradient(const NormBackward& args, int64_t row) {
    const C* statistics = static_cast<const C*>(args.statistics);
    if (row >= args.norm.rows) return;
    reciprocal = statistics[row];
    if (!args.norm.rms) mean = statistics[args.norm.rows + row];
  }

  static __device__ void prefetch(const NormBackward& args, int64_t row) {
    if (threadIdx.x > 0 || row >= args.norm.rows) return;
    prefetch_to_l2(static_cast<const C*>(args.statistics) + row);
    if (!args.norm.rms)
      prefetch_to_l2(static_cast<const C*>(args.statistics) + args.norm.rows + row);
  }

  template <class At, int N>
  __device__ __forceinline__ void add_terms(Sums<C, kTerms>& sums, At span, Pack<C, N> x,
                                            Pack<C, N> dy, Pack<C, N> weight) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C u = span.has(i) ? (x[i] - mean) * reciprocal : 0;
      const C g = rounded_product(dy[i], weight[i]);
      sums[kGU] = mul_add(g, u, sums[kGU]);
      sums[kGG] = mul_add(g, g, sums[kGG]);
      sums[kG] += g;
      sums[kU] += u;
    }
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

  C reciprocal = 0, mean = 0, drift = 0, mean_g = 0, projection = 0;
  bool trusted = false;
};

// What a row's sums are made from. S is the type of the norm's input, and Y of its output.
template <class S, class Y>
struct NormOperands {
  using C = ComputeType<S>;
  static constexpr int kLength = kSpanLength<Y>;
  template <int N>
  struct Loaded {
    Packed<S, N> x;
    Packed<Y, N> dy;
  };

  template <class At>
  __device__ Loaded<At::kLength> load(At span) const {
    return {span.template read<S>(args.input), span.template read<Y>(args.grad_output)};
  }
  template <int K, class Spans, class Index>
  __device__ void prefetch(const Spans& spans, Index first) const {
    spans.template prefetch<S, K>(args.input, first);
    spans.template prefetch<Y, K>(args.grad_output, first);
  }

  // The row's threads within one warp must call it.
  __device__ __forceinline__ SlowGradient slow_gradient(int64_t row) const {
    const auto at = [&](int64_t i) { return load(element_at(args.norm, row, i)); };
    return SlowGradient(
        WarpTeam(), args.norm, [&](int64_t i) -> double { return at(i).x.values()[0]; },
        [&](int64_t i) { return double{at(i).dy.values()[0]} * weight.read(Span<1>(i, true))[0]; });
  }

  NormBackward args;
  Weight<S> weight;
};

// T is the branch's type. A plain norm has no residual, and T = S.
template <class T, class S, class Y, bool kResidual>
struct SpanGradients {
  using C = ComputeType<S>;
  using Operands = NormOperands<S, Y>;
  static constexpr int kSums = kResidual ? 3 : 2;

  template <int K, class Spans, class Index>
  __device__ void prefetch(const Spans& spans, Index first) const {
    norm.template prefetch<K>(spans, first);
    if constexpr (kResidual) {
      spans.template prefetch<S, K>(grad_sum, first);
      spans.template prefetch<K>(keep, first);
    }
  }

  // Writes the span's gradients, and adds it to the sums for weight, norm bias and bias.
  template <class Row, class At, int N = At::kLength>
  __device__ __forceinline__ void deliver(const Row& row, At span, Span<N> columns,
                                          const typename Operands::template Loaded<N>& in,
                                          Pack<C, N>* sums) const {
    using Wide = decltype(row.normalized(0));
    const auto through_sum = span.template read<S>(kResidual ? grad_sum : ConstRows{});
    const uint32_t bits = kResidual ? keep_bits(keep, span) : 0;
    const Pack<C, N> x = in.x.opaque().values(), dy = in.dy.opaque().values();
    const Pack<C, N> w = norm.weight.read(columns);
    Pack<C, N> dx;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      add_term(sums[0], i, C(dy[i] * row.normalized(x[i])));
      add_term(sums[1], i, dy[i]);
      // The product is rounded as it was in the mean, so that a uniform gradient cancels exactly.
      dx[i] = row.gradient(x[i], rounded_product(Wide{dy[i]}, Wide{w[i]}));
    }
    if constexpr (kResidual) {
      Pack<C, N> branch = through_sum.values();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        dx[i] += branch[i];
        branch[i] = dx[i] * keep_factor(bits, i, scale);
        add_term(sums[2], i, branch[i]);
        dx[i] *= alpha;
      }
      span.template write<T>(grad_branch, branch);
    }
    span.template write<S>(norm.args.grad_input.data, dx);
  }

  Operands norm;
  ConstRows grad_sum;
  KeepMask keep;
  void* grad_branch;
  C scale, alpha;
};

}  // namespace fusezoo::cuda
