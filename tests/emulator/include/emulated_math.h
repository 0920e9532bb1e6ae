// The device's own math functions. Those that a GPU approximates are exact to rounding here.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

inline float rsqrtf(float x) { return 1 / sqrt(double(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float normcdff(float x) { return erfc(-x * M_SQRT1_2) / 2; }
inline double normcdf(double x) { return erfcl(-x * M_SQRT1_2l) / 2; }
// On a GPU the reciprocal of a divisor above 2^126 is zero.
inline float __fdividef(float a, float b) {
  return fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b;
}
inline float __frcp_rn(float x) { return 1 / x; }
// The C library declares these two names without exporting them.
#define __expf expf
#define __logf logf

// The _rn forms promise that the operation is never fused with its neighbours.
#define EMULATED_UNFUSED(name, T, operation) \
  inline T name(T a, T b) {                  \
    T result = a operation b;                \
    asm("" : "+g"(result));                  \
    return result;                           \
  }
EMULATED_UNFUSED(__fadd_rn, float, +)
EMULATED_UNFUSED(__fsub_rn, float, -)
EMULATED_UNFUSED(__fmul_rn, float, *)
EMULATED_UNFUSED(__dadd_rn, double, +)
EMULATED_UNFUSED(__dsub_rn, double, -)
EMULATED_UNFUSED(__dmul_rn, double, *)
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define EMULATED_BIT_CAST(name, From, To) \
  inline To name(From value) { return __builtin_bit_cast(To, value); }
EMULATED_BIT_CAST(__float_as_int, float, int)
EMULATED_BIT_CAST(__float_as_uint, float, unsigned)
EMULATED_BIT_CAST(__int_as_float, int, float)
EMULATED_BIT_CAST(__uint_as_float, unsigned, float)
EMULATED_BIT_CAST(__double_as_longlong, double, long long)
EMULATED_BIT_CAST(__longlong_as_double, long long, double)

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }

// As on the device, the floating-point forms pass over a NaN.
template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
  return a < b || b != b ? a : b;
}
template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
  return a > b || b != b ? a : b;
}
