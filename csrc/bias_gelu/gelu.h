// GELU and its slope, on vectors or scalars. Include cpu/simd.h or cuda/scalar.cuh first.
//
// With a = |x|, gelu(x) = max(x, 0) - a * tail(a). The tail is computed directly, not as 1 - erf
// or 1 - tanh, so negative results keep their relative accuracy until they underflow.
#pragma once

#include "common/math.h"

namespace fusezoo::FUSEZOO_TARGET {

// T is the storage type, which sets the accuracy needed; V holds values of its compute type.
template <class T, bool kTanh, class V>
class Gelu {
 public:
  FUSEZOO_KERNEL_INLINE explicit Gelu(V x) : x_(x) {
    // Past the limit the tail is zero in C. The comparisons let NaN through.
    const V limit = all(kDouble ? (kTanh ? 22 : 39) : (kTanh ? 11 : 15));
    const V size = magnitude(x);
    a_ = if_less(limit, size, limit, size);
    const V decay = kTanh ? logistic_decay() : gaussian<T, kBoost>(a_);
    // At the limit the results underflow by themselves, which only a CPU does slowly.
    decay_ = std::is_scalar_v<V> ? decay : if_less(limit, size, V{}, decay);
    ratio_ = kTanh ? sigmoid_from_decay<T>(decay_, kUnboost) : mills_ratio<T>(a_);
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

  static FUSEZOO_KERNEL_INLINE V all(double value) { return constant<C, V>(value); }

  // exp magnifies the rounding of its argument, so that error is passed along.
  FUSEZOO_KERNEL_INLINE V logistic_decay() const {
    const V square = a_ * a_, cubic = all(-kCubic);
    if constexpr (kShort)
      return exponential<T, kBoost>(a_ * mul_add(cubic, square, all(-kLinear)), V{});
    // A linear term of few bits makes `linear - rate` exact.
    const V linear = all(-1.595703125), linear_rest = all(-6.5996605730711759784e-5);
    const V cubic_rest = all(kDouble ? 6.17514991815531545e-19 : -2.39883239599e-9);
    const V rate = mul_add(cubic, square, linear), high = a_ * rate;
    V rate_rest = exact_mul_add(cubic, square, linear - rate) + linear_rest;
    rate_rest = mul_add(cubic, exact_mul_add(a_, a_, -square), rate_rest);
    rate_rest = mul_add(cubic_rest, square, rate_rest);
    return exponential<T, kBoost>(high, mul_add(a_, rate_rest, exact_mul_add(a_, rate, -high)));
  }

  V x_, a_;
  V decay_, ratio_;  // tail(a) * 2^kBoost = decay_ * ratio_
};

}  // namespace fusezoo::FUSEZOO_TARGET
