// Numbers whose exponent has no practical bounds, and the way from them to a kernel's results.
#pragma once

#include <math.h>
#include <string.h>

#include "det/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// Pivots between 2^-kSafeExponent * max(1, largest entry) and 2^kSafeExponent show that whatever
// underflowed on the way was far below rounding. The bound is the smallest normal over eps^2.
template <class T>
constexpr int kSafeExponent = sizeof(T) == 4 ? 80 : 918;
template <class T>
constexpr T kSafeSize = sizeof(T) == 4 ? 0x1p80 : 0x1p918;

FUSEZOO_INLINE int clamp(int value, int low, int high) {
  return value < low ? low : (value > high ? high : value);
}

// For the exponents of normal doubles.
FUSEZOO_INLINE double power_of_two(int exponent) {
  const uint64_t bits = static_cast<uint64_t>(exponent + 1023) << 52;
  double power;
  memcpy(&power, &bits, sizeof(power));
  return power;
}

// A power of two as three finite factors, which reach from the least subnormal past the largest T.
template <class T>
struct Shift {
  Shift() = default;
  FUSEZOO_INLINE explicit Shift(int exponent) {
    constexpr int kReach = sizeof(T) == 4 ? 315 : 2555;
    exponent = clamp(exponent, -kReach, kReach);
    third = static_cast<T>(power_of_two(exponent / 3));
    rest = static_cast<T>(power_of_two(exponent - exponent / 3 * 2));
  }
  FUSEZOO_INLINE T operator()(T value) const { return value * third * third * rest; }

  T third, rest;
};

// mantissa * 2^exponent, with a mantissa that is near 1, or 0.
struct Unbounded {
  static constexpr int kExponentOfZero = -(1 << 28);

  static FUSEZOO_INLINE Unbounded of(double value, int exponent = 0) {
    int shift = 0;
    const double mantissa = frexp(value, &shift);
    return {mantissa, value == 0 ? kExponentOfZero : exponent + shift};
  }
  FUSEZOO_INLINE double value() const { return Shift<double>(exponent)(mantissa); }

  FUSEZOO_INLINE Unbounded operator-() const { return {-mantissa, exponent}; }
  FUSEZOO_INLINE Unbounded operator*(Unbounded other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }
  FUSEZOO_INLINE Unbounded operator/(Unbounded other) const {
    return of(mantissa / other.mantissa, exponent - other.exponent);
  }
  FUSEZOO_INLINE Unbounded operator-(Unbounded other) const {
    const int top = exponent > other.exponent ? exponent : other.exponent;
    return {aligned_to(top) - other.aligned_to(top), top};
  }
  FUSEZOO_INLINE double aligned_to(int top) const {
    return mantissa * power_of_two(clamp(exponent - top, -900, 0));
  }

  double mantissa;
  int exponent;
};

template <class T>
FUSEZOO_INLINE void write_det(const DetForwardArgs& args, int64_t index, Unbounded det) {
  T* result = static_cast<T*>(args.result.data) + index;
  if (!args.logabsdet.data) {
    *result = static_cast<T>(det.value());
    return;
  }
  constexpr double kLn2 = 0.693147180559945309;
  const double size = fabs(det.mantissa);
  *result = static_cast<T>(size > 0 ? copysign(1.0, det.mantissa) : size);
  static_cast<T*>(args.logabsdet.data)[index] = static_cast<T>(log(size) + det.exponent * kLn2);
}

// The factor of the transposed inverse in a gradient, in two parts. Solving with `early` on the
// right-hand side, at the scale of the answer where that is safe, keeps its small entries.
template <class T>
struct GradientScale {
  FUSEZOO_INLINE GradientScale(const DetBackwardArgs& args, int64_t index, Unbounded det) {
    Unbounded scale = Unbounded::of(static_cast<const T*>(args.weight.data)[index]);
    if (!args.log) scale = scale * det;
    const int exponent = clamp(scale.exponent, -16, kSafeExponent<T>);
    early = static_cast<T>(scale.mantissa * power_of_two(exponent));
    late = Shift<T>(scale.exponent - exponent);
  }

  T early;
  Shift<T> late;
};

}  // namespace fusezoo::FUSEZOO_TARGET
