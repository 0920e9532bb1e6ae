// The device's own math functions. Those that a GPU approximates have the worst error that NVIDIA
// documents. Other approximations, such as __expf, are left out, so a kernel with one fails to
// load.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

namespace emulator {

// `exact` rounded, and then moved by `ulps`. The argument decides which way, so that a result
// repeats. What a float holds exactly stays so, as it does on a GPU for 1/1 and 2^0.
inline float with_error(double exact, int ulps, float argument) {
  const float nearest = exact;
  if (nearest == exact || !isnormal(nearest)) return nearest;
  const bool upward = __builtin_bit_cast(uint32_t, argument) * 0x9E3779B9u >> 31;
  const auto bits = __builtin_bit_cast(uint32_t, nearest);
  return __builtin_bit_cast(float, upward ? bits + ulps : bits - ulps);
}

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

}  // namespace emulator

// rcp.approx.ftz.f32 and ex2.approx.ftz.f32, with the bounds that NVIDIA gives them.
inline float approximate_reciprocal(float x) {
  return emulator::flushed(emulator::with_error(1.0 / emulator::flushed(x), 1, x));
}
inline float approximate_exp2(float x) {
  return emulator::flushed(emulator::with_error(exp2(double{x}), 2, x));
}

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
