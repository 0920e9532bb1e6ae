// What every kernel sees: dtypes, raw arrays and a context. No torch, no CUDA.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__)
#define FUSEZOO_INLINE __host__ __device__ __forceinline__
#define FUSEZOO_KERNEL_INLINE __device__ __forceinline__
#else
#define FUSEZOO_INLINE inline __attribute__((always_inline))
#define FUSEZOO_KERNEL_INLINE FUSEZOO_INLINE
#endif

// The CPU library holds each kernel once per instruction set; the others hold it once. Code that
// kernels share lives in namespace FUSEZOO_TARGET too, so that the linker cannot hand one
// instruction set's copy of an inline function to another.
#define FUSEZOO_DECLARE_IN(target, name, Args) \
  namespace target {                           \
  void name(Context&, const Args&);            \
  }
#define FUSEZOO_DECLARE_KERNEL(name, Args) \
  FUSEZOO_DECLARE_IN(baseline, name, Args) \
  FUSEZOO_DECLARE_IN(avx2, name, Args)     \
  FUSEZOO_DECLARE_IN(avx512, name, Args)   \
  FUSEZOO_DECLARE_IN(cuda, name, Args)

#ifndef FUSEZOO_TARGET
#define FUSEZOO_TARGET cuda
#endif

namespace fusezoo {

enum class DType : int32_t { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

// Dense arrays. A null `data` is an absent input, or an output that nobody wants.
struct ConstArray {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// The most bytes that a GPU thread moves at once, and the most elements that this can be.
constexpr int kAccessBytes = 16, kLongestSpan = 8;

// An input matrix. A CPU kernel gets a dense one. On a GPU it is aligned to kAccessBytes, and may
// have a `gap` of elements after each row, if both that and the width divide by kLongestSpan.
struct ConstRows : ConstArray {
  int64_t gap = 0;
};

class Context {
 public:
  // Uninitialised, 64-byte aligned memory on the kernel's device, valid for the work that the op
  // starts. Call it from the op's own thread only.
  virtual void* scratch(int64_t bytes) = 0;

  void* stream = nullptr;
  int device = -1;

 protected:
  ~Context() = default;
};

// Storage only: each target supplies the conversions.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using ComputeType = std::conditional_t<std::is_same_v<T, double>, double, float>;

namespace FUSEZOO_TARGET {

FUSEZOO_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FUSEZOO_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
FUSEZOO_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
FUSEZOO_INLINE constexpr int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }

// Calls `body` with a value of the float type that `dtype` names.
template <class Body>
void dispatch_float(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    default:
      return body(double{});
  }
}

// Calls `body(branch, stream)` for the terms of a residual sum: one type, or 16 bits and float32.
template <class Body>
void dispatch_residual(DType branch, DType stream, const Body& body) {
  dispatch_float(branch, [&](auto value) {
    if constexpr (sizeof(value) == 2) {
      if (stream == DType::kFloat32) return body(value, float{});
    }
    body(value, value);
  });
}

template <class Body>
void dispatch_bool(bool flag, const Body& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace FUSEZOO_TARGET
}  // namespace fusezoo
