// The residual sum of a span, with one branch for its rare cases in place of one an element.
#pragma once

#include "cuda/scalar.cuh"
#include "dropout/factors.cuh"
// After the scalar operations, which it uses.
#include "residual_bias/sum.h"

namespace fusezoo::cuda {

// Element i is fast(i) if all of those are finite, and careful(i) if not.
template <class C, int N, class Fast, class Careful>
__device__ __forceinline__ Pack<C, N> finite_or(Fast fast, Careful careful) {
  Pack<C, N> values;
  C zero = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) zero = mul_add(values[i] = fast(i), C{0}, zero);
  if (__builtin_expect(zero == 0, true)) return values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = careful(i);
  return values;
}

template <bool kDropout, class C, int N>
__device__ __forceinline__ Pack<C, N> sum_span(Pack<C, N> x, Pack<C, N> bias, uint32_t keep_bits,
                                               C scale, C alpha, Pack<C, N> r) {
  const auto keep = [&](int i) { return keep_factor(keep_bits, i, scale); };
  return finite_or<C, N>(
      [&](int i) { return residual_sum<kDropout, false>(x[i], bias[i], keep(i), alpha, r[i]); },
      [&](int i) { return residual_sum<kDropout>(x[i], bias[i], keep(i), alpha, r[i]); });
}

}  // namespace fusezoo::cuda
