// The momentum update of many tensors, and the norm of many gradients. Each tensor is a flat run
// of elements. The tables are in host memory; what they point to is on the kernel's device.
#pragma once

#include "common/kernel.h"

namespace fusezoo {

struct MomentumTensor {
  void* param;
  const void* grad;
  void* velocity;  // null without momentum
  float* master;   // null, unless the parameter has 16 bits and a master weight
  int64_t count;
  double lr;
  const double* device_lr;  // replaces lr, if not null
  double weight_decay;
};

// One dtype for all three, but that a 16-bit parameter may have either of the others in float32.
struct MomentumDTypes {
  DType param, grad, velocity;
};

struct MomentumSlot {
  MomentumTensor tensor;
  MomentumDTypes dtypes;
};

struct MomentumRule {
  double momentum;
  double dampening;
  double rescale_grad;
  double max_grad_norm;
  const double* grad_norm;  // null: no clipping
  const float* grad_scale;  // null: 1
  const float* found_inf;   // not null and not zero: write nothing
  bool nesterov;
  bool follow_params;  // a parameter that is not its master, rounded, replaces that master
};

struct MomentumArgs {
  const MomentumSlot* slots;  // none is empty, and what is written does not overlap
  int64_t slot_count;
  MomentumRule rule;
};

struct Gradient {
  ConstArray values;
  int64_t count;
};

struct GradientNormArgs {
  const Gradient* gradients;  // none is empty
  int64_t gradient_count;
  double* norm;
};

FUSEZOO_DECLARE_KERNEL(merged_momentum, MomentumArgs)
FUSEZOO_DECLARE_KERNEL(gradient_norm, GradientNormArgs)

}  // namespace fusezoo
