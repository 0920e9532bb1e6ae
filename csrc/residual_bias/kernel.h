#pragma once

#include "common/kernel.h"

namespace fusezoo {

struct Alpha {
  double value;
  const double* on_device;  // if set, it takes the place of `value`

  FUSEZOO_INLINE double get() const { return on_device ? *on_device : value; }
};

// `output` has the residual's dtype, and may be the very array `input` or `residual`.
struct ResidualBiasForward {
  ConstRows input, residual;
  ConstArray bias;
  Alpha alpha;
  Array output;
  int64_t rows, width;
};

// The input's gradient is `grad_output` itself. `residual` is there only for alpha's gradient,
// which comes out by column.
struct ResidualBiasBackward {
  ConstRows grad_output, residual;
  Alpha alpha;
  Array grad_residual, grad_bias, grad_alpha;
  int64_t rows, width;
};

FUSEZOO_DECLARE_KERNEL(residual_bias_forward, ResidualBiasForward)
FUSEZOO_DECLARE_KERNEL(residual_bias_backward, ResidualBiasBackward)

}  // namespace fusezoo
