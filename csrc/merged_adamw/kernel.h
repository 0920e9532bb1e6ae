// AdamW. A parameter's states are its two moments and, for AMSGrad, the largest second one so far.
#pragma once

#include "multi_tensor/kernel.h"

namespace fusezoo {

struct AdamW {
  static constexpr int kStates = 3;
  using Own = CountedRates<AdamW>;

  // Both bias corrections, moved out of the loop: the step is lr * gain * m / (sqrt(v) + eps).
  struct Correction {
    double gain, eps;
  };

  double beta1, beta2, eps;
};

FUSEZOO_DECLARE_KERNEL(merged_adamw, UpdateArgs<AdamW>)

}  // namespace fusezoo
