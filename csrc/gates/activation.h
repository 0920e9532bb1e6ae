// The activations of a gate, on vectors or scalars. Include cpu/simd.h or cuda/scalar.cuh first.
// T is the storage type, which sets the accuracy needed; V holds values of its compute type.
#pragma once

#include "bias_gelu/gelu.h"
#include "gates/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// The far tail starts this far below zero, where the activation is about to become subnormal.
template <class T, Activation kKind>
constexpr double kTailStart = kKind == Activation::kSilu   ? (sizeof(T) == 8 ? 700 : 80)
                              : kKind == Activation::kGelu ? (sizeof(T) == 8 ? 37 : 13)
                                                           : (sizeof(T) == 8 ? 21 : 10);

// In the far tail it keeps the values of the tail's start.
template <class T, class V>
class Silu {
 public:
  FUSEZOO_KERNEL_INLINE explicit Silu(V x) {
    // The comparisons let NaN through.
    const V high = all(kTailStart<T, Activation::kSilu>), low = -high;
    x_ = if_less(x, low, low, x);
    inner_ = if_less(high, x_, high, x_);
    decay_ = exponential<T>(-inner_, V{});
    sigmoid_ = divide(all(1), all(1) + decay_);
  }

  FUSEZOO_KERNEL_INLINE V value() const { return x_ * sigmoid_; }
  // decay * sigmoid is 1 - sigmoid, without the cancellation.
  FUSEZOO_KERNEL_INLINE V slope() const {
    return mul_add(inner_, decay_ * sigmoid_, all(1)) * sigmoid_;
  }

 private:
  static FUSEZOO_KERNEL_INLINE V all(double value) { return constant<ComputeType<T>, V>(value); }

  V x_, inner_, decay_, sigmoid_;
};

// The slow path for factor * (a * b), where the factor is the activation or its slope at x. It may
// underflow, and a * b overflow, although the result is an ordinary number.
template <class T, Activation kKind, class V>
class Rescue {
 public:
  // The three factors of a float16 result cannot make up for so much.
  static constexpr bool kPossible = !std::is_same_v<T, Half>;

  // Nonzero in the lanes that need it.
  static FUSEZOO_KERNEL_INLINE auto wanted(V x, V product) {
    // A GELU fades out through the subnormal numbers, which a small product leaves negligible.
    const V size = magnitude(product);
    const auto in_tail = x < all(-kTailStart<T, kKind>);
    if constexpr (kKind == Activation::kSilu) return in_tail | (size == all(__builtin_inf()));
    if constexpr (kKind != Activation::kSilu)
      return (in_tail & (size > all(16))) | (size == all(__builtin_inf()));
  }

  template <bool kSlope>
  static FUSEZOO_KERNEL_INLINE V product(V x, V factor, V a, V b) {
    // The factor is coefficient * root^4. By the tail's end no product can lift it above zero.
    const V start = all(kTailStart<T, kKind>), end = all(kTailEnd);
    const V depth = if_less(-x, start, start, if_less(end, -x, end, -x)), square = depth * depth;
    V root, coefficient = -depth;
    if constexpr (kKind == Activation::kSilu) {
      root = exponential<C>(depth * all(-0.25), V{});
      if constexpr (kSlope) coefficient = all(1) - depth;
    } else if constexpr (kKind == Activation::kGelu) {
      root = gaussian<C>(depth * all(0.5));
      const V series = polynomial<C>(divide(all(1), square), 1, -1, 3, -15, 105, -945, 10395);
      coefficient =
          all(0.39894228040143267794) * (kSlope ? divide(series, depth) - depth : -series);
    } else {
      const V cubic = all(-0.071354816272600248776), linear = all(-1.5957691216057307118);
      root = exponential<C>(depth * all(0.25) * mul_add(cubic, square, linear), V{});
      if constexpr (kSlope) {
        coefficient = mul_add(depth, mul_add(all(3) * cubic, square, linear), all(1));
      }
    }
    const V first = coefficient * root;
    const V in_tail =
        if_less(magnitude(a * b), all(__builtin_inf()), a * b * first * root * root * root,
                (a * first * root) * (b * root * root));
    return if_less(x, -start, in_tail, a * factor * b);
  }

 private:
  using C = ComputeType<T>;
  static constexpr double kTailEnd = kKind == Activation::kSilu   ? (sizeof(T) == 8 ? 2400 : 320)
                                     : kKind == Activation::kGelu ? (sizeof(T) == 8 ? 70 : 25)
                                                                  : (sizeof(T) == 8 ? 32 : 16);

  static FUSEZOO_KERNEL_INLINE V all(double value) { return constant<C, V>(value); }
};

}  // namespace fusezoo::FUSEZOO_TARGET
