#pragma once

#include "common/kernel.h"

namespace fusezoo {

struct BiasGeluForward {
  ConstRows input;
  ConstArray bias;
  Array output;
  int64_t rows, width;
  bool tanh_form;
};

struct BiasGeluBackward {
  ConstRows grad_output, input;
  ConstArray bias;
  Array grad_input, grad_bias;
  int64_t rows, width;
  bool tanh_form;
};

FUSEZOO_DECLARE_KERNEL(bias_gelu_forward, BiasGeluForward)
FUSEZOO_DECLARE_KERNEL(bias_gelu_backward, BiasGeluBackward)

}  // namespace fusezoo
