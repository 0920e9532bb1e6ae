// Conversions between dtypes, and packs of elements that move in accesses of up to 16 bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>

#include "common/kernel.h"

namespace fusezoo::cuda {

// Rounds to nearest even, and only once: a double does not pass through float.
template <class To, class From>
__device__ __forceinline__ To convert(From value) {
  constexpr bool kFromDouble = std::is_same_v<From, double>;
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Half>) {
    return convert<To>(__half2float(__ushort_as_half(value.bits)));
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return convert<To>(__uint_as_float(unsigned(value.bits) << 16));
  } else if constexpr (std::is_same_v<To, Half>) {
    return {__half_as_ushort(kFromDouble ? __double2half(value) : __float2half_rn(value))};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return {
        __bfloat16_as_ushort(kFromDouble ? __double2bfloat16(value) : __float2bfloat16_rn(value))};
  } else {
    return static_cast<To>(value);
  }
}

// Two 16-bit numbers in one word. One instruction rounds both.
template <class To>
__device__ __forceinline__ uint32_t convert_pair(float low, float high) {
  const auto as_word = [](auto pair) {
    uint32_t word;
    memcpy(&word, &pair, sizeof(word));
    return word;
  };
  if constexpr (std::is_same_v<To, Half>) {
    return as_word(__floats2half2_rn(low, high));
  } else {
    return as_word(__floats2bfloat162_rn(low, high));
  }
}

// How many elements fill the widest access.
template <class T>
constexpr int kPackSize = kAccessBytes / sizeof(T);

// N elements in registers. N is a power of two.
template <class T, int N = kPackSize<T>>
struct Pack {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <class To, class From, int N>
__device__ __forceinline__ Pack<To, N> convert(Pack<From, N> pack) {
  Pack<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = convert<To>(pack[i]);
  return result;
}

// Whether every pointer allows 16-byte accesses. A null one does.
template <class... Pointee>
FUSEZOO_INLINE bool all_aligned(const Pointee*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kAccessBytes == 0;
}

// The type of one access to a pack. Given 16-bit members, nvcc would split 16 bytes in two.
template <size_t Bytes>
using PackWord = std::conditional_t<
    Bytes >= 16, uint4,
    std::conditional_t<Bytes == 8, uint2, std::conditional_t<Bytes == 4, uint32_t, uint16_t>>>;

// `source` must be aligned to the pack's size, or to 16 bytes if that is less.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* source) {
  using Word = PackWord<sizeof(Pack<T, N>)>;
  Pack<T, N> pack;
  Word words[sizeof(pack) / sizeof(Word)];
#pragma unroll
  for (int i = 0; i < int(sizeof(pack) / sizeof(Word)); ++i) {
    words[i] = reinterpret_cast<const Word*>(source)[i];
  }
  memcpy(&pack, words, sizeof(pack));
  return pack;
}

// `target` must be global memory, aligned likewise.
template <int N, class T>
__device__ __forceinline__ void store_pack(T* target, Pack<T, N> pack) {
  using Word = PackWord<sizeof(pack)>;
  Word words[sizeof(pack) / sizeof(Word)];
  memcpy(words, &pack, sizeof(pack));
#pragma unroll
  for (int i = 0; i < int(sizeof(pack) / sizeof(Word)); ++i) {
#if defined(__CUDA_ARCH__)
    // A plain store that stands under a condition is often split into words.
    __stwb(reinterpret_cast<Word*>(target) + i, words[i]);
#else
    reinterpret_cast<Word*>(target)[i] = words[i];
#endif
  }
}

// Starts a line on its way from memory. Unlike an early load, it holds no register.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// For unaligned data and the end of a row: the first `count` elements, one by one, then zeros.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_elements(const T* source, int64_t count) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = i < count ? source[i] : T{};
  return pack;
}

template <int N, class T>
__device__ __forceinline__ void store_elements(T* target, Pack<T, N> pack, int64_t count) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) target[i] = pack[i];
  }
}

// Calls `body` with a value of the float type that `dtype` names. For small arrays, such as
// weights, this uniform branch is cheaper than a kernel for each combination of dtypes.
template <class Body>
__device__ __forceinline__ auto with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Half{});
  return body(double{});
}

template <class To>
__device__ __forceinline__ To load_as(ConstArray array, int64_t index) {
  return with_float_type(array.dtype, [&](auto type) {
    return convert<To>(static_cast<const decltype(type)*>(array.data)[index]);
  });
}

template <class From>
__device__ __forceinline__ void store_as(Array array, int64_t index, From value) {
  with_float_type(array.dtype, [&](auto type) {
    static_cast<decltype(type)*>(array.data)[index] = convert<decltype(type)>(value);
  });
}

}  // namespace fusezoo::cuda
