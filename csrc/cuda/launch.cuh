// The one way to start a kernel: on the call's stream, checked, and without waiting for the device.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/kernel.h"

namespace fusezoo::cuda {

constexpr int64_t kMaxGridX = 0x7fffffff;
constexpr int64_t kMaxGridYZ = 65535;

// The shape of a grid or a block. Unlike dim3, it does not wrap a large count round silently.
struct Extent {
  Extent(int64_t x, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {}
  int64_t x, y, z;
};

[[noreturn, gnu::noinline]] inline void fail(const char* action, const char* cause) {
  throw std::runtime_error(std::string("fusezoo: could not ") + action + ": " + cause);
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that it is not blamed on a later call.
  fail(action, cudaGetErrorString(status));
}

inline int multiprocessor_count(const Context& context) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, context.device),
        "count the GPU's multiprocessors");
  return count;
}

inline cudaLaunchConfig_t launch_config(const Context& context, Extent grid, Extent block,
                                        size_t shared_bytes) {
  const auto narrow = [](Extent extent) {
    if (uint64_t(extent.x | extent.y | extent.z) > kMaxGridX) {
      fail("launch a CUDA kernel", "the input needs more blocks than the limit of a grid");
    }
    return dim3(extent.x, extent.y, extent.z);
  };
  return {narrow(grid), narrow(block), shared_bytes, static_cast<cudaStream_t>(context.stream)};
}

// As kernel<<<grid, block, shared_bytes, stream>>>(arguments...). An empty grid launches nothing.
// Static and dynamic shared memory together must fit the 48 KB that every GPU grants unasked.
template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Extent grid, Extent block,
            size_t shared_bytes, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  const cudaLaunchConfig_t config = launch_config(context, grid, block, shared_bytes);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a CUDA kernel");
}

// The block's `shared_bytes` of dynamic shared memory, aligned to 16 bytes.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
#if defined(__CUDACC__)
  extern __shared__ __align__(16) unsigned char memory[];
#else
  void* memory = dynamic_shared_memory();  // From the stand-in for CUDA that the tests use.
#endif
  return reinterpret_cast<T*>(memory);
}

}  // namespace fusezoo::cuda
