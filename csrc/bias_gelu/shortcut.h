// GELU on a CPU, with a shorter way for the exact form in bfloat16, which is bound by arithmetic.
#pragma once

#include "cpu/bundle.h"
// After the vector types, whose operations it uses.
#include "bias_gelu/gelu.h"

namespace fusezoo::FUSEZOO_TARGET {

constexpr float kShortcutLimit = 6;

// Up to the limit, the 16th root of the tail is nearly a polynomial, and so is that of the slope
// at -a once its zero is divided out. The fits err by 3e-5, relatively.
template <bool kSlope, class V>
FUSEZOO_INLINE V gelu_shortcut(V x, V a) {
  V tail = kSlope
               ? polynomial<float>(a, 0.9748307, -0.016164858, -0.0236116362, -0.00182730514,
                                   0.000884102012, -6.30344558e-5, -2.99971394e-7, 1.20770401e-7)
               : polynomial<float>(a, 0.957604958, -0.0477889359, -0.0177353926, -0.00141961092,
                                   0.000690285485, -3.86123154e-5, -2.14674238e-6, 1.91643696e-7);
#pragma GCC unroll 4
  for (int doubling = 0; doubling < 4; ++doubling) tail = tail * tail;
  if constexpr (kSlope) {
    const V at_minus_a = (0.75179152f - a) * tail;
    return if_less(x, V{}, at_minus_a, 1.0f - at_minus_a);
  } else {
    return mul_add(-a, tail, if_less(x, V{}, V{}, x));
  }
}

FUSEZOO_INLINE bool any_beyond_shortcut(Vec<float> a) { return any(a > kShortcutLimit); }
FUSEZOO_INLINE bool any_beyond_shortcut(Bundle<float> a) {
  // As integers, sizes keep their order, and a NaN cannot hide a large one.
  auto largest = (Words)a.parts[0];
#pragma GCC unroll 4
  for (Vec<float> part : a.parts) largest = (Words)part > largest ? (Words)part : largest;
  return any(largest > (Words)splat(kShortcutLimit));
}

template <class T, bool kTanh, bool kSlope, class V>
FUSEZOO_INLINE V gelu(V x) {
  const auto in_full = [&]() FUSEZOO_LAMBDA {
    const Gelu<T, kTanh, V> full(x);
    return kSlope ? full.slope() : full.value();
  };
  if constexpr (std::is_same_v<T, BFloat16> && !kTanh) {
    const V a = magnitude(x), result = gelu_shortcut<kSlope>(x, a);
    if (__builtin_expect(!any_beyond_shortcut(a), true)) return result;
    // Lane by lane, so that no result depends on its neighbours.
    return if_less(kShortcutLimit - V{}, a, in_full(), result);
  } else {
    return in_full();
  }
}

}  // namespace fusezoo::FUSEZOO_TARGET
