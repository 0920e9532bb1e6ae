// LayerNorm and RMSNorm, alone or after a residual sum.
#pragma once

#include "common/kernel.h"
#include "dropout/kernel.h"

namespace fusezoo {

// `statistics` holds, in the compute type, each row's reciprocal deviation and then, for
// LayerNorm, each row's rounded mean. A negative reciprocal marks a row for the slow path.
struct Norm {
  ConstArray weight;
  double weight_offset, eps;
  bool rms;
  int64_t rows, width;
};

// On a GPU, a 16-bit input may have a float32 output, and then a float32 `grad_output`.
struct NormForward {
  Norm norm;
  ConstRows input;
  ConstArray norm_bias;
  Array output;
  void* statistics;
};

struct NormBackward {
  Norm norm;
  ConstRows grad_output, input;
  const void* statistics;
  Array grad_input, grad_weight, grad_norm_bias;
};

// sum = keep * (branch + bias) + alpha * residual, which is then the norm's input.
struct ResidualNormForward {
  NormForward of_sum;
  ConstRows branch, residual;
  ConstArray bias;
  KeepMask keep;
  double alpha;
  Array sum;
};

// `of_sum.grad_input` receives the residual's gradient. `grad_branch` has null data where it would
// be equal to that, and `grad_sum` where the sum was not used.
struct ResidualNormBackward {
  NormBackward of_sum;
  ConstRows grad_sum;
  KeepMask keep;
  double alpha;
  Array grad_branch, grad_bias;
};

FUSEZOO_DECLARE_KERNEL(norm_forward, NormForward)
FUSEZOO_DECLARE_KERNEL(norm_backward, NormBackward)
FUSEZOO_DECLARE_KERNEL(residual_norm_forward, ResidualNormForward)
FUSEZOO_DECLARE_KERNEL(residual_norm_backward, ResidualNormBackward)

}  // namespace fusezoo
