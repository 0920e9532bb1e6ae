// What the loader must know to tell whether the kernels can launch. None of it starts a context.
#include <cuda_runtime_api.h>

#include "common/counters.h"

// Such as "sm_80 sm_90 compute_90": machine code, and PTX for the driver to compile.
FUSEZOO_EXPORT const char* fusezoo_cuda_code() { return FUSEZOO_CUDA_CODE; }

// Both count 1000 for a major release, and 10 for a minor one.
FUSEZOO_EXPORT int fusezoo_cuda_toolkit() { return CUDART_VERSION; }

FUSEZOO_EXPORT int fusezoo_cuda_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}
