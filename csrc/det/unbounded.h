// The numbers of the slow path, whose exponent has no practical bounds.
#pragma once

#include <math.h>

#include "det/scaled.h"

namespace fusezoo::FUSEZOO_TARGET {

// mantissa * 2^exponent, with a mantissa that is near 1, or 0.
struct Unbounded {
  static constexpr int kExponentOfZero = -(1 << 28);

  static FUSEZOO_INLINE Unbounded of(double value, int exponent = 0) {
    if (value == 0) return {0, kExponentOfZero};
    int shift = 0;
    const double mantissa = frexp(value, &shift);
    return {mantissa, exponent + shift};
  }
  FUSEZOO_INLINE double value() const { return Scaling<double>::Shift(exponent)(mantissa); }
  FUSEZOO_INLINE double sign() const {
    return fabs(mantissa) > 0 ? copysign(1.0, mantissa) : mantissa;
  }
  FUSEZOO_INLINE double log_magnitude() const { return log(fabs(mantissa)) + exponent * M_LN2; }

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
    return mantissa * Scaling<double>::power_of_two(greater(exponent - top, -900));
  }

  double mantissa;
  int exponent;
};

}  // namespace fusezoo::FUSEZOO_TARGET
