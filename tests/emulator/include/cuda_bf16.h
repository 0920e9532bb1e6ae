// The bfloat16 conversions that kernels use.
#pragma once

#include <cstdint>

struct __nv_bfloat16 {
  uint16_t bits;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return {uint16_t(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

struct __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  return {__float2bfloat16_rn(low), __float2bfloat16_rn(high)};
}

// Rounding to odd on the way through float keeps the second rounding from seeing a false tie.
inline __nv_bfloat16 __double2bfloat16(double value) {
  const float nearest = value;
  auto bits = __builtin_bit_cast(uint32_t, nearest);
  if (nearest != value) bits = (bits - (__builtin_fabs(nearest) > __builtin_fabs(value))) | 1;
  return __float2bfloat16_rn(__builtin_bit_cast(float, bits));
}
