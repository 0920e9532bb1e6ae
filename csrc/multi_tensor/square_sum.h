// Sums of squares that neither overflow nor vanish, the same on the CPU and the GPU.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// A sum of squares over the whole range of double: Blue's three accumulators. `tiny` holds squares
// of values times kScale, and `huge` squares of values over kScale.
struct SquareSum {
  static constexpr double kScale = 0x1p600;
  double tiny, plain, huge;

  FUSEZOO_INLINE SquareSum operator+(const SquareSum& other) const {
    return {tiny + other.tiny, plain + other.plain, huge + other.huge};
  }
  FUSEZOO_INLINE void operator+=(const SquareSum& other) { *this = *this + other; }

  FUSEZOO_INLINE double root() const {
    if (huge != 0) return __builtin_sqrt(huge + plain / kScale / kScale) * kScale;
    if (plain != 0) return __builtin_sqrt(plain + tiny / kScale / kScale);
    return __builtin_sqrt(tiny) / kScale;
  }
};

// `sum_of(scale)` gives the sum of (x * scale)^2 in C over some elements. It is called a second
// time only if the squares left C's range.
template <class C, class SumOf>
FUSEZOO_INLINE SquareSum square_sum(const SumOf& sum_of) {
  constexpr bool kIsFloat = sizeof(C) == 4;
  constexpr C kLowest = static_cast<C>(kIsFloat ? 0x1p-80 : 0x1p-900);
  constexpr C kScale = static_cast<C>(kIsFloat ? 0x1p90 : SquareSum::kScale);
  const C sum = sum_of(C{1});
  if (sum >= kLowest && sum <= 1 / kLowest) return {0, sum, 0};
  const bool is_tiny = sum < kLowest;
  const double scaled = sum_of(is_tiny ? kScale : 1 / kScale);
  if constexpr (kIsFloat) {
    constexpr double kSquare = double{kScale} * kScale;
    return {0, scaled * (is_tiny ? 1 / kSquare : kSquare), 0};
  } else {
    return is_tiny ? SquareSum{scaled, 0, 0} : SquareSum{0, 0, scaled};
  }
}

}  // namespace fusezoo::FUSEZOO_TARGET
