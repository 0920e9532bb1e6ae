// The host's side of the runtime: CUDA's limits on a launch, and the record of what ran.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <unordered_map>

#include "emulator.h"

namespace emulator {
namespace {

// Few, so that a small input already sends a persistent kernel round its loop.
constexpr int kMultiprocessors = 3;
constexpr size_t kMaxArgumentBytes = 4096;

struct Kernel {
  int thread_bound = kMaxThreads;
  int widest_block = 0;
};

std::mutex device;
std::unordered_map<const void*, Kernel> kernels;
std::string unreported_fault;
thread_local std::string last_fault;

void require(bool condition, const char* what, size_t value, size_t limit) {
  if (!condition) throw Fault{format("%s is %zu, outside the limit of %zu", what, value, limit)};
}

void require_extent(const char* what, size_t value, size_t limit) {
  require(value >= 1 && value <= limit, what, value, limit);
}

void require_current(cudaStream_t stream) {
  if (stream != current_stream()) throw Fault{"work was put on a stream other than the current"};
}

void check_limits(const Launch& launch, const Kernel& kernel) {
  const dim3 grid = launch.config.gridDim, block = launch.config.blockDim;
  const size_t shared = launch.config.dynamicSmemBytes;
  require_current(launch.config.stream);
  require_extent("grid x", grid.x, 0x7fffffff);
  require_extent("grid y", grid.y, 65535);
  require_extent("grid z", grid.z, 65535);
  require_extent("block z", block.z, 64);
  require_extent("block size", size_t(block.x) * block.y * block.z, kernel.thread_bound);
  require(shared <= kMaxSharedBytes, "dynamic shared memory", shared, kMaxSharedBytes);
  require(launch.argument_bytes <= kMaxArgumentBytes, "argument size", launch.argument_bytes,
          kMaxArgumentBytes);
}

template <typename Work>
cudaError_t on_device(Work work) {
  const std::lock_guard lock(device);
  try {
    work();
    return cudaSuccess;
  } catch (const Fault& fault) {
    unreported_fault = last_fault = "emulator fault: " + fault.message;
    return cudaErrorLaunchFailure;
  }
}

}  // namespace

std::string format(const char* pattern, ...) {
  char text[1024];
  va_list values;
  va_start(values, pattern);
  vsnprintf(text, sizeof(text), pattern, values);
  va_end(values);
  return text;
}

void* current_stream() { return &device; }

cudaError_t launch(const Launch& launch) {
  return on_device([&] {
    Kernel& kernel = kernels[launch.kernel];
    check_limits(launch, kernel);
    const dim3 block = launch.config.blockDim;
    kernel.widest_block = std::max<int>(kernel.widest_block, block.x * block.y * block.z);
    begin_launch_memory();
    run_grid(launch);
  });
}

EMULATOR_EXPORT void emulator_declare_kernel(const void* kernel, int thread_bound) {
  kernels[kernel].thread_bound = thread_bound;
}

// The most threads that a block of this kernel has had: zero if it never ran.
EMULATOR_EXPORT int emulator_widest_block(const void* kernel) {
  return kernels[kernel].widest_block;
}

// The latest fault since the last call, or an empty string.
EMULATOR_EXPORT const char* emulator_take_fault() {
  static std::string taken;
  taken.clear();
  taken.swap(unreported_fault);
  return taken.c_str();
}

}  // namespace emulator

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::kMultiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  return emulator::on_device([&] {
    emulator::require_current(stream);
    if (bytes == 0) return;
    if (!emulator::is_writable(address, bytes)) throw emulator::Fault{"out of bounds: a memset"};
    memset(address, value, bytes);
  });
}

const char* cudaGetErrorString(cudaError_t) { return emulator::last_fault.c_str(); }
