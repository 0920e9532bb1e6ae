// Stands in for the CUDA runtime, so that the host compiler takes a .cu file as it is.
// Synchronising, allocating and float atomics are left out: a kernel that uses one fails to build.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "emulated_device.h"

// Marks reach the runtime as section alignments, which symbols.py reads back from the objects. A
// shared variable's alignment also leaves an empty gap after it for stray accesses to fall into.
#define __global__ __attribute__((aligned(32)))
#define __launch_bounds__(threads, ...) __attribute__((aligned(emulator::bound_mark(threads))))
#define __shared__ static __attribute__((aligned(65536)))

#define __host__
#define __device__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __restrict__  // It would let the host compiler move accesses across barriers.

// The scheduler sets these as it switches threads. Being const, they are read without a hook.
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;
using emulator::dynamic_shared_memory;

enum cudaError_t { cudaSuccess = 0, cudaErrorLaunchFailure = 719 };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  void* attrs;
  unsigned numAttrs;
};

namespace emulator {

constexpr int bound_mark(int threads) {
  int mark = 64;
  while (mark < 2 * threads) mark *= 2;
  return mark;
}

struct Launch {
  cudaLaunchConfig_t config;
  const void* kernel;
  size_t argument_bytes;
  void (*run_thread)(const void* closure);
  const void* closure;
};

cudaError_t launch(const Launch& launch);

template <typename... Parameters>
constexpr size_t argument_bytes() {
  size_t end = 0;
  ((end += -end % alignof(Parameters) + sizeof(Parameters)), ...);
  return end;
}

template <typename... Parameters>
cudaError_t launch_kernel(const cudaLaunchConfig_t& config, void (*kernel)(Parameters...),
                          Parameters... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  // Not instrumented: this is the one place where a thread may read the host's stack.
  auto call = [&]() __attribute__((no_sanitize("thread", "alignment"))) { kernel(arguments...); };
  return launch({config, reinterpret_cast<const void*>(kernel), argument_bytes<Parameters...>(),
                 [](const void* closure) { (*static_cast<const decltype(call)*>(closure))(); },
                 &call});
}

}  // namespace emulator

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  return emulator::launch_kernel<Parameters...>(*config, kernel, arguments...);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream);
const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

#include "emulated_intrinsics.h"
#include "emulated_math.h"
