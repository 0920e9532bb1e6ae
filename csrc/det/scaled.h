// The arithmetic that keeps the fast path in range. V is a T, or a SIMD vector of them, and I is
// the signed integer type of the same shape.
#pragma once

#include <string.h>

#include "det/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

template <class T>
using SignedBits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

// Pivots between max(1, largest entry) / kSafeSize and kSafeSize show that whatever underflowed on
// the way was far below rounding. The bound is eps^2 over the smallest normal number.
template <class T>
constexpr T kSafeSize = sizeof(T) == 4 ? 0x1p80 : 0x1p918;

template <class T, class V = T, class I = SignedBits<T>>
struct Scaling {
  static constexpr int kFractionBits = sizeof(T) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr int kSafeExponent = kBias - 1 - 2 * kFractionBits;

  template <class To, class From>
  static FUSEZOO_INLINE To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
  }

  static FUSEZOO_INLINE I clamp(I exponent, int low = 1 - kBias, int high = kBias - 1) {
    const I raised = exponent < low ? I{} + low : exponent;
    return raised > high ? I{} + high : raised;
  }

  // For the exponents of normal numbers.
  static FUSEZOO_INLINE V power_of_two(I exponent) {
    return same_bits<V, I>((exponent + kBias) << kFractionBits);
  }

  // A power of two as three finite factors, which reach from the least subnormal to infinity.
  // The factor furthest from 1 comes last, so that a subnormal result is rounded once.
  struct Shift {
    FUSEZOO_INLINE explicit Shift(I exponent) {
      const I last = clamp(exponent), middle = clamp(exponent - last);
      factors[0] = power_of_two(clamp(exponent - last - middle));
      factors[1] = power_of_two(middle);
      factors[2] = power_of_two(last);
    }
    FUSEZOO_INLINE V operator()(V value) const {
      return value * factors[0] * factors[1] * factors[2];
    }
    V factors[3];
  };

  // mantissa * 2^exponent.
  struct Product {
    // Leaves the mantissa's magnitude in [1, 2) if the factor is of a safe size.
    FUSEZOO_INLINE void multiply(V factor) {
      mantissa *= factor;
      const I shift = clamp((same_bits<I>(mantissa) >> kFractionBits & (2 * kBias + 1)) - kBias);
      mantissa *= power_of_two(-shift);
      exponent += shift;
    }

    FUSEZOO_INLINE V value() const { return Shift(exponent)(mantissa); }
    FUSEZOO_INLINE V sign() const { return mantissa < 0 ? V{} - 1 : V{} + 1; }

    // log(m) = 2 atanh((m - 1) / (m + 1)), whose series is short for m in [1 / sqrt 2, sqrt 2].
    FUSEZOO_INLINE V log_magnitude() const {
      const V size = mantissa * sign();
      const auto halve = size > T(1.4142135623730951);
      const V m = halve ? size / 2 : size, s = (m - 1) / (m + 1);
      V series{};
      for (int power = sizeof(T) == 4 ? 9 : 21; power > 0; power -= 2) {
        series = series * (s * s) + T(2) / power;
      }
      // An integer added to the bits of this number is added to its value.
      const V origin = T(1.5) * power_of_two(I{} + kFractionBits);
      const V twos =
          same_bits<V, I>(same_bits<I>(origin) + (halve ? exponent + 1 : exponent)) - origin;
      constexpr T kLn2Head = 0.693359375, kLn2Tail = -2.121944400546905827679e-4;
      return twos * kLn2Head + (twos * kLn2Tail + s * series);
    }

    V mantissa = V{} + 1;
    I exponent = I{};
  };

  // The factor of the transposed inverse in a gradient, in two parts. Solving with `early` on the
  // right-hand side, at the scale of the answer where that is safe, keeps its small entries.
  struct GradientScale {
    V early;
    Shift late;
  };

  static FUSEZOO_INLINE GradientScale gradient_scale(V weight, Product det) {
    Product scale;
    scale.multiply(weight);
    scale.multiply(det.mantissa);
    const I exponent = scale.exponent + det.exponent, early = clamp(exponent, -16, kSafeExponent);
    return {scale.mantissa * power_of_two(early), Shift(exponent - early)};
  }
};

// Writes the forward results of one matrix.
template <class T, class Det>
FUSEZOO_INLINE void write_det(const DetForwardArgs& args, int64_t index, const Det& det) {
  static_cast<T*>(args.result.data)[index] = args.logabsdet.data ? det.sign() : det.value();
  if (args.logabsdet.data) static_cast<T*>(args.logabsdet.data)[index] = det.log_magnitude();
}

}  // namespace fusezoo::FUSEZOO_TARGET
