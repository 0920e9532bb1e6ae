// The exponential and the normal distribution's tail, written once for vectors and scalars. V holds
// values of T's compute type, and T sets the accuracy. Include cpu/simd.h or cuda/scalar.cuh first.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// `value` in every lane.
template <class C, class V>
FUSEZOO_KERNEL_INLINE V constant(double value) {
  return static_cast<C>(value) - V{};
}

// Coefficients from the constant term up.
template <class C, class V, class... Rest>
FUSEZOO_KERNEL_INLINE V polynomial(V x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant<C, V>(first);
  } else {
    return mul_add(polynomial<C>(x, rest...), x, constant<C, V>(first));
  }
}

// exp(high + low) * 2^kBoost, which must be a normal number. A boost lets a small factor stay
// normal until the last product. `low` is a rounding error of `high`; 16-bit types ignore it.
// The minimax fits err by 3e-6, 2e-9 and 4e-18.
template <class T, int kBoost = 0, class V>
FUSEZOO_KERNEL_INLINE V exponential(V high, V low) {
  using C = ComputeType<T>;
  const V log2_e = constant<C, V>(1.4426950408889634074);
#if defined(FUSEZOO_HAS_APPROXIMATE_EXP2)
  if constexpr (sizeof(T) == 2) return approximate_exp2(mul_add(high, log2_e, V{kBoost}));
#endif
  // Adding this rounds to an integer, and leaves the wanted exponent in the lowest bits.
  const V rounder = constant<C, V>((sizeof(T) == 8 ? 0x1.8p52 + 1023 : 0x1.8p23 + 127) + kBoost);
  const V rounded = mul_add(high, log2_e, rounder), k = rounded - rounder;
  V mantissa;
  if constexpr (sizeof(T) == 2) {
    const V r = mul_add(k, constant<C, V>(-0.69314718055994530942), high);
    mantissa = polynomial<C>(r, 1, 0.9999655518, 0.5000313576, 0.1678982853, 0.04151074769);
  } else if constexpr (sizeof(T) == 8) {
    const V r = mul_add(k, constant<C, V>(-0x1.62e42feep-1), high) +
                mul_add(k, constant<C, V>(-1.90821492927058770002e-10), low);
    mantissa = polynomial<C>(r, 1, 1, 0.50000000000000136, 0.166666666666661837,
                             0.0416666666665067629, 0.00833333333356407686, 0.00138888889495998375,
                             0.000198412694152346865, 2.48014869834649884e-5,
                             2.75576383151172832e-6, 2.7632424808611477e-7, 2.49900913708510686e-8);
  } else {
    const V r = mul_add(k, constant<C, V>(-0.693359375), high) +
                mul_add(k, constant<C, V>(2.12194440e-4), low);
    mantissa = polynomial<C>(r, 1, 1.000000034, 0.4999999381, 0.166664219, 0.04166807193,
                             0.008374961821, 0.001384175885);
  }
  return mantissa * low_bits_as_exponent(rounded);
}

// exp(-a^2 / 2) * 2^kBoost. exp magnifies the rounding of its argument, so that is passed along.
template <class T, int kBoost = 0, class V>
FUSEZOO_KERNEL_INLINE V gaussian(V a) {
  const V half = a * constant<ComputeType<T>, V>(-0.5), high = half * a;
  return exponential<T, kBoost>(high, sizeof(T) == 2 ? V{} : exact_mul_add(half, a, -high));
}

// The normal distribution's tail past a >= 0 over gaussian(a): their product is erfc(a / sqrt 2)
// / 2. The minimax fits err by 4e-7, 7e-9 and 5e-17, relatively.
template <class T, class V>
FUSEZOO_KERNEL_INLINE V mills_ratio(V a) {
  using C = ComputeType<T>;
  if constexpr (sizeof(T) == 2) {
    return divide(polynomial<C>(a, 0.5, 0.3627222041, 0.1199196145, 0.0171217268),
                  polynomial<C>(a, 1, 1.523314864, 0.9554023875, 0.3004018988, 0.04292239653));
  } else if constexpr (sizeof(T) == 8) {
    return divide(
        polynomial<C>(a, 0.5, 0.774580673800918984, 0.59361378791736718, 0.289018731514703442,
                      0.0975561358779263096, 0.0235778967828002514, 0.00407966942440441356,
                      0.000488991033823629181, 3.71210758258970401e-5, 1.37956107834820003e-6),
        polynomial<C>(a, 1, 2.34704590840469668, 2.55989926964663475, 1.71298013355281136,
                      0.781146936417111222, 0.254577073967698332, 0.060319825820324623,
                      0.0103192634572797934, 0.00122917679843094073, 9.30487382477489992e-5,
                      3.458046805578499e-6));
  } else {
    return divide(
        polynomial<C>(a, 0.5, 0.4386172214, 0.183449242, 0.04069819679, 0.004123773312),
        polynomial<C>(a, 1, 1.675119308, 1.203446144, 0.4700292724, 0.1020214875, 0.01033665263));
  }
}

// sigmoid(a) for a >= 0, from decay = exp(-a) * 2^kBoost and unboost = 2^-kBoost. sigmoid(-a) is
// exp(-a) times this, and tanh(a / 2) is twice this less 1.
template <class T, class V>
FUSEZOO_KERNEL_INLINE V sigmoid_from_decay(V decay, double unboost = 1) {
  using C = ComputeType<T>;
  const V one = constant<C, V>(1);
  return divide(one, mul_add(decay, constant<C, V>(unboost), one));
}

}  // namespace fusezoo::FUSEZOO_TARGET
