#pragma once

#include "common/kernel.h"

namespace fusezoo {

struct BiasGeluForward {
  ConstArray input, bias;
  Array output;
  int64_t rows, width;
  bool tanh_form;
};

struct BiasGeluBackward {
  ConstArray grad_output, input, bias;
  Array grad_input, grad_bias;
  int64_t rows, width;
  bool tanh_form;
};

FUSEZOO_DECLARE_KERNEL(bias_gelu_forward, BiasGeluForward)
FUSEZOO_DECLARE_KERNEL(bias_gelu_backward, BiasGeluBackward)

}  // namespace fusezoo
