// The vector type: the compiler's own, so + - * / < and ?: work, with scalars too. Intrinsics
// fill the gaps. Nothing is contracted behind our back: write mul_add for a fused multiply-add.
#pragma once

#include "common/kernel.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// A lambda in a hot loop must be inlined, or its vectors travel through memory.
#define FUSEZOO_LAMBDA __attribute__((always_inline))

namespace fusezoo::FUSEZOO_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kLanes<T>>
using Vec = typename VectorOf<T, kCount>::type;

template <class V>
using LaneOf = std::remove_cv_t<std::remove_reference_t<decltype(V{}[0])>>;

// What a comparison of two Vec<C> gives: all ones or all zeros in each lane.
template <class C>
using Mask = decltype(Vec<C>{} < Vec<C>{});

template <class C>
FUSEZOO_INLINE Vec<C> splat(C value) {
  return value - Vec<C>{};
}

template <class C>
FUSEZOO_INLINE Mask<C> lane_numbers() {
  Mask<C> numbers{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes<C>; ++lane) numbers[lane] = lane;
  return numbers;
}

// a * b + c, rounded once where the hardware can.
FUSEZOO_INLINE Vec<float> mul_add(Vec<float> a, Vec<float> b, Vec<float> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}
FUSEZOO_INLINE Vec<double> mul_add(Vec<double> a, Vec<double> b, Vec<double> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// a * b + c with the product unrounded on any hardware, for arithmetic that depends on it.
template <class V, class = LaneOf<V>>
FUSEZOO_INLINE V exact_mul_add(V a, V b, V c) {
#if defined(__AVX2__)
  return mul_add(a, b, c);
#else
  for (int lane = 0; lane < kLanes<LaneOf<V>>; ++lane) {
    c[lane] = sizeof(c[0]) == 4 ? double{a[lane]} * b[lane] + c[lane]
                                : __builtin_fma(a[lane], b[lane], c[lane]);
  }
  return c;
#endif
}

template <class V, class = LaneOf<V>>
FUSEZOO_INLINE V magnitude(V value) {
  using Bits = Mask<LaneOf<V>>;
  return (V)((Bits)value & ~(Bits)(-V{}));
}

template <class V, class = LaneOf<V>>
FUSEZOO_INLINE V divide(V a, V b) {
  return a / b;
}

template <class V, class = LaneOf<V>>
FUSEZOO_INLINE V if_less(V a, V b, V yes, V no) {
  return a < b ? yes : no;
}

// The power of two whose biased exponent stands in the lowest bits of `value`.
template <class V, class = LaneOf<V>>
FUSEZOO_INLINE V low_bits_as_exponent(V value) {
  using Bits = Vec<std::make_unsigned_t<LaneOf<Mask<LaneOf<V>>>>>;
  return (V)((Bits)value << (sizeof(value[0]) == 4 ? 23 : 52));
}

// Whether any bit of an integer vector is set.
template <class V>
FUSEZOO_INLINE bool any(V bits) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)bits, (__m512i)bits) != 0;
#elif defined(__AVX2__)
  return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
#else
  const auto words = (Vec<uint64_t>)bits;
  return (words[0] | words[1]) != 0;
#endif
}

template <class V>
FUSEZOO_INLINE bool all_finite(V value) {
#if defined(__AVX512F__)
  constexpr int kNanOrInfinity = 0x99;
  if constexpr (sizeof(value[0]) == 4) return !_mm512_fpclass_ps_mask(value, kNanOrInfinity);
  if constexpr (sizeof(value[0]) == 8) return !_mm512_fpclass_pd_mask(value, kNanOrInfinity);
#else
  return !any(value - value != 0);
#endif
}

template <class T, int kCount>
FUSEZOO_INLINE T sum_halves(Vec<T, kCount> value) {
  if constexpr (kCount == 2) {
    return value[0] + value[1];
  } else {
    Vec<T, kCount / 2> halves[2];
    __builtin_memcpy(halves, &value, sizeof(value));
    return sum_halves<T, kCount / 2>(halves[0] + halves[1]);
  }
}

template <class V>
FUSEZOO_INLINE LaneOf<V> sum_lanes(V value) {
  return sum_halves<LaneOf<V>, kLanes<LaneOf<V>>>(value);
}

// `value` in the lanes whose bit is set, zero in the rest.
template <class V>
FUSEZOO_INLINE V where_bits(uint32_t bits, V value) {
#if defined(__AVX512F__)
  if constexpr (sizeof(value[0]) == 4) return _mm512_maskz_mov_ps(bits, value);
  if constexpr (sizeof(value[0]) == 8) return _mm512_maskz_mov_pd(bits, value);
#else
  using Bits = Mask<LaneOf<V>>;
  const Bits lane_bit = (Bits{} + 1) << lane_numbers<LaneOf<V>>();
  return (V)((Bits)value & ((lane_bit & static_cast<LaneOf<Bits>>(bits)) == lane_bit));
#endif
}

// The 64-bit products of the low 32 bits of each lane.
FUSEZOO_INLINE Vec<uint64_t> multiply_low_words(Vec<uint64_t> a, Vec<uint64_t> b) {
#if defined(__AVX512F__)
  return (Vec<uint64_t>)_mm512_mul_epu32((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Vec<uint64_t>)_mm256_mul_epu32((__m256i)a, (__m256i)b);
#else
  return (a & 0xffffffffu) * (b & 0xffffffffu);
#endif
}

}  // namespace fusezoo::FUSEZOO_TARGET
