// The operations of cpu/simd.h on single numbers, for arithmetic that both devices share.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include <cstring>

#include "common/kernel.h"

namespace fusezoo::cuda {

__device__ __forceinline__ float mul_add(float a, float b, float c) { return fmaf(a, b, c); }
__device__ __forceinline__ double mul_add(double a, double b, double c) { return fma(a, b, c); }

template <class C>
__device__ __forceinline__ C exact_mul_add(C a, C b, C c) {
  return mul_add(a, b, c);
}

// A product that nvcc will not fuse into the addition that follows it.
__device__ __forceinline__ float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double rounded_product(double a, double b) { return __dmul_rn(a, b); }

__device__ __forceinline__ float magnitude(float value) { return fabsf(value); }
__device__ __forceinline__ double magnitude(double value) { return fabs(value); }

// One instruction each. CUDA's own functions add three more for subnormal numbers, which these two
// flush to zero. The emulator has stand-ins with the documented errors.
#if defined(__CUDACC__)
__device__ __forceinline__ float approximate_reciprocal(float value) {  // within 1 ulp
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
__device__ __forceinline__ float approximate_exp2(float value) {  // within 2 ulp
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
#endif
#define FUSEZOO_HAS_APPROXIMATE_EXP2

// Within 2 ulp, for a divisor that is far from overflow and underflow.
__device__ __forceinline__ float divide(float a, float b) { return a * approximate_reciprocal(b); }
__device__ __forceinline__ double divide(double a, double b) { return a / b; }

template <class C>
__device__ __forceinline__ C if_less(C a, C b, C yes, C no) {
  return a < b ? yes : no;
}

template <class C>
__device__ __forceinline__ bool all_finite(C value) {
  return magnitude(value) < C(INFINITY);
}

template <class C>
__device__ __forceinline__ C low_bits_as_exponent(C value) {
  std::conditional_t<sizeof(C) == 4, uint32_t, uint64_t> bits;
  memcpy(&bits, &value, sizeof(C));
  bits <<= sizeof(C) == 4 ? 23 : 52;
  memcpy(&value, &bits, sizeof(C));
  return value;
}

}  // namespace fusezoo::cuda
