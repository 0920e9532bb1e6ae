// The float16 conversions that kernels use, from the host compiler's own type.
#pragma once

#include <cstdint>

struct __half {
  _Float16 value;
};

struct __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return __builtin_bit_cast(__half, bits); }
inline uint16_t __half_as_ushort(__half half) { return __builtin_bit_cast(uint16_t, half); }
inline float __half2float(__half half) { return half.value; }
inline __half __float2half_rn(float value) { return {_Float16(value)}; }
inline __half2 __floats2half2_rn(float low, float high) {
  return {{_Float16(low)}, {_Float16(high)}};
}
inline __half __double2half(double value) { return {_Float16(value)}; }
