// Determinants of `count` row-major n x n matrices, in float32 or float64, and their gradients.
#pragma once

#include "common/kernel.h"

namespace fusezoo {

constexpr int kMaxCpuOrder = 256;
constexpr int kMaxCudaOrder = 32;

struct DetForwardArgs {
  ConstArray input;
  Array result;     // the determinant, or only its sign if there is a `logabsdet`
  Array logabsdet;  // may be absent
  int64_t count;
  int n;
};

// Factors each matrix again, which is cheaper than storing and loading the factors.
struct DetBackwardArgs {
  ConstArray input;
  ConstArray weight;  // one for each matrix
  Array grad;         // weight * the cofactor matrix, or with `log` weight * the transposed inverse
  int64_t count;
  int n;
  bool log;
};

FUSEZOO_DECLARE_KERNEL(det_forward, DetForwardArgs)
FUSEZOO_DECLARE_KERNEL(det_backward, DetBackwardArgs)

}  // namespace fusezoo
