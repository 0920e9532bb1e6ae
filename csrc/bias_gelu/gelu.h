// GELU and its slope, on vectors or scalars. Include cpu/simd.h or cuda/scalar.cuh first.
//
// With a = |x|, gelu(x) = max(x, 0) - a * tail(a). The tail is computed directly, not as 1 - erf
// or 1 - tanh, so negative results keep their relative accuracy until they underflow.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// Coefficients from the constant term up.
template <class C, class V, class... Rest>
FUSEZOO_KERNEL_INLINE V polynomial(V x, double first, Rest... rest) {
  const V constant = static_cast<C>(first) - V{};
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return mul_add(polynomial<C>(x, rest...), x, constant);
  }
}

// T is the storage type, which sets the accuracy needed; V holds values of its compute type.
template <class T, bool kTanh, class V>
class Gelu {
 public:
  FUSEZOO_KERNEL_INLINE explicit Gelu(V x) : x_(x) {
    // Past the limit the tail is zero in C. The comparisons let NaN through.
    const V limit = all(kDouble ? (kTanh ? 22 : 39) : (kTanh ? 11 : 15));
    const V size = magnitude(x);
    a_ = if_less(limit, size, limit, size);
    const V decay = kTanh ? logistic_decay() : gaussian_decay();
    decay_ = if_less(limit, size, V{}, decay);
    ratio_ = kTanh ? divide(all(1), mul_add(decay_, all(kUnboost), all(1))) : mills_ratio();
  }

  FUSEZOO_KERNEL_INLINE V value() const {
    return mul_add(a_ * ratio_ * decay_, all(-kUnboost), if_less(x_, V{}, V{}, x_));
  }

  FUSEZOO_KERNEL_INLINE V slope() const {
    V at_minus_a;
    if constexpr (kTanh) {
      const V rate = mul_add(all(-3 * kCubic), a_ * a_, all(-kLinear));
      at_minus_a = mul_add(a_ * rate, ratio_, all(1)) * ratio_ * decay_;
    } else {
      at_minus_a = mul_add(a_, all(-0.39894228040143267794), ratio_) * decay_;
    }
    return if_less(x_, V{}, at_minus_a * all(kUnboost),
                   mul_add(at_minus_a, all(-kUnboost), all(1)));
  }

 private:
  using C = ComputeType<T>;
  static constexpr bool kDouble = sizeof(T) == 8, kShort = sizeof(T) == 2;
  // The decay is carried times 2^kBoost, so that only a final result can be subnormal.
  static constexpr int kBoost = kDouble ? 256 : 64;
  static constexpr double kUnboost = kDouble ? 0x1p-256 : 0x1p-64;
  // The tanh form is x * sigmoid(kLinear * x + kCubic * x^3).
  static constexpr double kLinear = 1.5957691216057307118, kCubic = 0.071354816272600248776;

  static FUSEZOO_KERNEL_INLINE V all(double constant) { return static_cast<C>(constant) - V{}; }

  // exp(high + low) * 2^kBoost. The minimax fits err by 3e-6, 2e-9 and 4e-18.
  static FUSEZOO_KERNEL_INLINE V boosted_exp(V high, V low) {
    // Adding this rounds to an integer, and leaves the wanted exponent in the lowest bits.
    const V rounder = all((kDouble ? 0x1.8p52 + 1023 : 0x1.8p23 + 127) + kBoost);
    const V rounded = mul_add(high, all(1.4426950408889634074), rounder), k = rounded - rounder;
    V mantissa;
    if constexpr (kShort) {
      const V r = mul_add(k, all(-0.69314718055994530942), high);
      mantissa = polynomial<C>(r, 1, 0.9999655518, 0.5000313576, 0.1678982853, 0.04151074769);
    } else if constexpr (kDouble) {
      const V r = mul_add(k, all(-0x1.62e42feep-1), high) +
                  mul_add(k, all(-1.90821492927058770002e-10), low);
      mantissa =
          polynomial<C>(r, 1, 1, 0.50000000000000136, 0.166666666666661837, 0.0416666666665067629,
                        0.00833333333356407686, 0.00138888889495998375, 0.000198412694152346865,
                        2.48014869834649884e-5, 2.75576383151172832e-6, 2.7632424808611477e-7,
                        2.49900913708510686e-8);
    } else {
      const V r = mul_add(k, all(-0.693359375), high) + mul_add(k, all(2.12194440e-4), low);
      mantissa = polynomial<C>(r, 1, 1.000000034, 0.4999999381, 0.166664219, 0.04166807193,
                               0.008374961821, 0.001384175885);
    }
    return mantissa * low_bits_as_exponent(rounded);
  }

  // exp magnifies the rounding of its argument, so both decays pass that error along as `low`.
  FUSEZOO_KERNEL_INLINE V gaussian_decay() const {
    const V half = a_ * all(-0.5), high = half * a_;
    return boosted_exp(high, kShort ? V{} : exact_mul_add(half, a_, -high));
  }

  FUSEZOO_KERNEL_INLINE V logistic_decay() const {
    const V square = a_ * a_, cubic = all(-kCubic);
    if constexpr (kShort) return boosted_exp(a_ * mul_add(cubic, square, all(-kLinear)), V{});
    // A linear term of few bits makes `linear - rate` exact.
    const V linear = all(-1.595703125), linear_rest = all(-6.5996605730711759784e-5);
    const V cubic_rest = all(kDouble ? 6.17514991815531545e-19 : -2.39883239599e-9);
    const V rate = mul_add(cubic, square, linear), high = a_ * rate;
    V rate_rest = exact_mul_add(cubic, square, linear - rate) + linear_rest;
    rate_rest = mul_add(cubic, exact_mul_add(a_, a_, -square), rate_rest);
    rate_rest = mul_add(cubic_rest, square, rate_rest);
    return boosted_exp(high, mul_add(a_, rate_rest, exact_mul_add(a_, rate, -high)));
  }

  // Phi(-a) * exp(a^2 / 2). The minimax fits err by 4e-7, 7e-9 and 5e-17, relatively.
  FUSEZOO_KERNEL_INLINE V mills_ratio() const {
    if constexpr (kShort) {
      return divide(polynomial<C>(a_, 0.5, 0.3627222041, 0.1199196145, 0.0171217268),
                    polynomial<C>(a_, 1, 1.523314864, 0.9554023875, 0.3004018988, 0.04292239653));
    } else if constexpr (kDouble) {
      return divide(
          polynomial<C>(a_, 0.5, 0.774580673800918984, 0.59361378791736718, 0.289018731514703442,
                        0.0975561358779263096, 0.0235778967828002514, 0.00407966942440441356,
                        0.000488991033823629181, 3.71210758258970401e-5, 1.37956107834820003e-6),
          polynomial<C>(a_, 1, 2.34704590840469668, 2.55989926964663475, 1.71298013355281136,
                        0.781146936417111222, 0.254577073967698332, 0.060319825820324623,
                        0.0103192634572797934, 0.00122917679843094073, 9.30487382477489992e-5,
                        3.458046805578499e-6));
    } else {
      return divide(
          polynomial<C>(a_, 0.5, 0.4386172214, 0.183449242, 0.04069819679, 0.004123773312),
          polynomial<C>(a_, 1, 1.675119308, 1.203446144, 0.4700292724, 0.1020214875,
                        0.01033665263));
    }
  }

  V x_, a_;
  V decay_, ratio_;  // tail(a) * 2^kBoost = decay_ * ratio_
};

}  // namespace fusezoo::FUSEZOO_TARGET
