// What op.cpp needs in order to run its kernels on a GPU.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "common/call.h"
#include "common/counters.h"

namespace fusezoo {

// While it lives, the tensor's GPU is the current device. Its stream is torch's current one there.
class Call : public TensorCall {
 public:
  explicit Call(const Tensor& on_device)
      : TensorCall(on_device, Kernels::kGpu), guard_(cuda_index(on_device)) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  }

 private:
  // The dispatcher comes here if any one tensor of the call is on a GPU.
  static int cuda_index(const Tensor& tensor) {
    STD_TORCH_CHECK(tensor.is_cuda(), "fusezoo: the tensors of one call must be on one device");
    return tensor.get_device_index();
  }

  torch::stable::accelerator::DeviceGuard guard_;
};

}  // namespace fusezoo

#define FUSEZOO_RUN(call, kernel, args)          \
  do {                                           \
    static CallCounter counter(#kernel, "cuda"); \
    counter.count();                             \
    cuda::kernel(call, args);                    \
  } while (false)

#define FUSEZOO_IMPLEMENT(m) STABLE_TORCH_LIBRARY_IMPL(fusezoo, CUDA, m)
