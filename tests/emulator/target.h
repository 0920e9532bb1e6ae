// What op.cpp needs in order to run its CUDA kernels on CPU tensors, in the emulator.
#pragma once

#include <cstring>

#include "common/call.h"
#include "common/counters.h"
#include "runtime/emulator.h"

namespace fusezoo {

class Call : public TensorCall {
 public:
  explicit Call(const Tensor& on_device) : TensorCall(on_device, Kernels::kGpu) {
    stream = emulator::current_stream();
  }
  ~Call() override { emulator::revoke_buffers(); }

  void note_buffer(const void* data, int64_t bytes, Access access) override {
    if (bytes == 0) return;
    // All ones is a NaN in every float dtype, so an element that no thread writes shows.
    if (access == Access::kFill) std::memset(const_cast<void*>(data), 0xff, bytes);
    emulator::grant_buffer(data, bytes, access != Access::kRead);
  }
};

}  // namespace fusezoo

#define FUSEZOO_RUN(call, kernel, args)              \
  do {                                               \
    static CallCounter counter(#kernel, "emulator"); \
    counter.count();                                 \
    cuda::kernel(call, args);                        \
  } while (false)

#define FUSEZOO_IMPLEMENT(m) STABLE_TORCH_LIBRARY_IMPL(fusezoo, CPU, m)
