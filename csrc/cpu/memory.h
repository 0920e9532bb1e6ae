// Vector loads and stores at any alignment, converting between storage and compute types.
#pragma once

#include "cpu/simd.h"

namespace fusezoo::FUSEZOO_TARGET {

// How many lanes take part. A partial load gives zeros in the others.
struct AllLanes {};
struct FirstLanes {
  int count;
};

template <class Raw, class T>
FUSEZOO_INLINE Raw load_raw(const T* source, AllLanes) {
  Raw raw;
  __builtin_memcpy(&raw, source, sizeof(raw));
  return raw;
}

template <class Raw, class T>
FUSEZOO_INLINE void store_raw(T* target, Raw raw, AllLanes) {
  // A typed store, unlike memcpy, does not make the compiler reload every pointer in reach.
  typedef Raw Unaligned __attribute__((aligned(1)));
  *reinterpret_cast<Unaligned*>(target) = raw;
}

template <class Raw, class T>
FUSEZOO_INLINE Raw load_raw(const T* source, FirstLanes lanes) {
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << (lanes.count * sizeof(T))) - 1;
  if constexpr (sizeof(Raw) == 64) return (Raw)_mm512_maskz_loadu_epi8(bytes, source);
  if constexpr (sizeof(Raw) == 32) return (Raw)_mm256_maskz_loadu_epi8(bytes, source);
#elif defined(__AVX2__)
  // A memcpy of unknown length is a call, which spills every register and stalls the next load.
  const int words = lanes.count * sizeof(T) / 4;
  const auto* const first = reinterpret_cast<const int*>(source);
  if constexpr (sizeof(Raw) == 32) {
    static_assert(sizeof(T) >= 4);
    return (Raw)_mm256_maskload_epi32(first, (__m256i)(lane_numbers<float>() < words));
  } else {
    const auto whole = _mm_maskload_epi32(first, (__m128i)(Vec<int, 4>{0, 1, 2, 3} < words));
    if (sizeof(T) > 2 || lanes.count % 2 == 0) return (Raw)whole;
    const auto last = load_raw<uint16_t>(source + lanes.count - 1, AllLanes{});
    const Vec<uint16_t, 8> numbers{1, 2, 3, 4, 5, 6, 7, 8};
    return (Raw)(numbers == uint16_t(lanes.count) ? last : (Vec<uint16_t, 8>)whole);
  }
#else
  Raw raw{};
  __builtin_memcpy(&raw, source, lanes.count * sizeof(T));
  return raw;
#endif
}

template <class Raw, class T>
FUSEZOO_INLINE void store_raw(T* target, Raw raw, FirstLanes lanes) {
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << (lanes.count * sizeof(T))) - 1;
  if constexpr (sizeof(Raw) == 64) _mm512_mask_storeu_epi8(target, bytes, (__m512i)raw);
  if constexpr (sizeof(Raw) == 32) _mm256_mask_storeu_epi8(target, bytes, (__m256i)raw);
#elif defined(__AVX2__)
  // In pieces of fixed lengths. Masked stores are slow on AMD processors.
  const int bytes = lanes.count * sizeof(T);
  char* const to = reinterpret_cast<char*>(target);
#pragma GCC unroll 5
  for (int piece = sizeof(Raw); piece >= int{sizeof(T)}; piece /= 2) {
    const int done = bytes & -2 * piece;
    if (bytes & piece) __builtin_memcpy(to + done, reinterpret_cast<char*>(&raw) + done, piece);
  }
#else
  __builtin_memcpy(target, &raw, lanes.count * sizeof(T));
#endif
}

using Words = Vec<uint32_t>;
using Shorts = Vec<uint16_t, kLanes<float>>;
using HalfOfFloats = Vec<float, kLanes<double>>;

#if defined(__AVX512F__)

FUSEZOO_INLINE Vec<float> decode(Shorts shorts, BFloat16) {
  const auto to_high_halves = (__m512i)(lane_numbers<float>() << 16);
  return (Vec<float>)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, to_high_halves,
                                                    _mm512_castsi256_si512((__m256i)shorts));
}

// A NaN is not rounded. It comes from arithmetic, so it is quiet and its high half is a NaN too.
FUSEZOO_INLINE Shorts encode(Vec<float> value, BFloat16) {
  const auto bits = (__m512i)value;
  const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
  const __m512i half =
      _mm512_mask_blend_epi32(odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
  const __m512i rounded =
      _mm512_mask_add_epi32(bits, _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q), bits, half);
  const auto high_halves = (__m512i)(lane_numbers<float>() * 0x40004 + 0x30001);
  return (Shorts)_mm512_castsi512_si256(_mm512_permutexvar_epi16(high_halves, rounded));
}

#else

FUSEZOO_INLINE Words widen(Shorts shorts) {
#if defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

// Each word must be below 2^16.
FUSEZOO_INLINE Shorts narrow(Words words) {
#if defined(__AVX2__)
  const auto bits = (__m256i)words;
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
#else
  return __builtin_convertvector(words, Shorts);
#endif
}

FUSEZOO_INLINE Vec<float> decode(Shorts shorts, BFloat16) {
#if defined(__AVX2__)
  // The broadcast is part of the load, which leaves one shuffle. An index of 0x80 gives zero.
  const auto to_high_halves = (__m256i)((Words)lane_numbers<float>() * 0x2020000 + 0x1008080);
  return (Vec<float>)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)shorts),
                                         to_high_halves);
#else
  return (Vec<float>)(widen(shorts) << 16);
#endif
}

FUSEZOO_INLINE Shorts encode(Vec<float> value, BFloat16) {
  const auto bits = (Words)value;
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return narrow(value == value ? nearest_even : Words{} + 0x7fc0);
}

#endif

FUSEZOO_INLINE Vec<float> decode(Shorts shorts, Half) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)shorts);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)shorts);
#else
  const Words bits = widen(shorts), size = bits & 0x7fff;
  const auto subnormal = __builtin_convertvector((Mask<float>)size, Vec<float>) * 0x1p-24f;
  const Words rebias = size >= 0x7c00 ? Words{} + (224u << 23) : Words{} + (112u << 23);
  return (Vec<float>)((size < 0x400 ? (Words)subnormal : (size << 13) + rebias) | (bits & 0x8000)
                                                                                      << 16);
#endif
}

FUSEZOO_INLINE Shorts encode(Vec<float> value, Half) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
  const Vec<float> size = magnitude(value);
  const auto bits = (Words)size;
  // Adding 0.5 rounds to multiples of 2^-24, the spacing of subnormal halves.
  const Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  return narrow((size < 0x1p-14f ? subnormal : (size < 0x1p16f ? normal : beyond)) |
                ((Words)value >> 16 & 0x8000));
#endif
}

FUSEZOO_INLINE Vec<double> to_double(HalfOfFloats floats) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(floats);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(floats);
#else
  return __builtin_convertvector(floats, Vec<double>);
#endif
}

// Loads a Vec<C> from storage type T: C is T itself, float over 16 bits, or double over float.
template <class C, class T, class Lanes = AllLanes>
FUSEZOO_INLINE Vec<C> load(const T* source, Lanes lanes = {}) {
  if constexpr (std::is_same_v<C, T>) {
    return load_raw<Vec<C>>(source, lanes);
  } else if constexpr (std::is_same_v<T, float>) {
    return to_double(load_raw<HalfOfFloats>(source, lanes));
  } else {
    return decode(load_raw<Shorts>(source, lanes), T{});
  }
}

// The inverse of load, rounding to nearest even.
template <class T, class V, class Lanes = AllLanes>
FUSEZOO_INLINE void store(T* target, V value, Lanes lanes = {}) {
  if constexpr (std::is_same_v<LaneOf<V>, T>) {
    store_raw(target, value, lanes);
  } else if constexpr (std::is_same_v<T, float>) {
    store_raw(target, __builtin_convertvector(value, HalfOfFloats), lanes);
  } else {
    store_raw(target, encode(value, T{}), lanes);
  }
}

// Asks for a cache line that a later pass will use. The address need not be valid.
template <class T>
FUSEZOO_INLINE void prefetch(const T* address) {
  __builtin_prefetch(address, 0, 3);
}

// For a single pass through an array. The hardware's own prefetcher starts again at each page.
FUSEZOO_INLINE void prefetch_ahead(const void* now) {
  constexpr uintptr_t kBytesAhead = 2048;
  prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(now) + kBytesAhead));
}

// Zeroes the lanes that take no part.
template <class V>
FUSEZOO_INLINE V only(AllLanes, V value) {
  return value;
}
template <class V>
FUSEZOO_INLINE V only(FirstLanes lanes, V value) {
  return where_bits((1u << lanes.count) - 1, value);
}

// Calls body(index, lanes) for each Vec<C> of `count` elements.
template <class C, class Body>
FUSEZOO_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes<C> <= count; index += kLanes<C>) body(index, AllLanes{});
  if (index < count) body(index, FirstLanes{static_cast<int>(count - index)});
}

// Single values, for slow paths.
template <class T>
FUSEZOO_INLINE double read_one(const T* source) {
  return load<ComputeType<T>>(source, FirstLanes{1})[0];
}
template <class T>
FUSEZOO_INLINE void write_one(T* target, double value) {
  store(target, splat(static_cast<ComputeType<T>>(value)), FirstLanes{1});
}

}  // namespace fusezoo::FUSEZOO_TARGET
