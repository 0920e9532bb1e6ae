// SGD with momentum. A parameter's one state is its velocity, which it lacks at a momentum of 0.
#pragma once

#include "multi_tensor/kernel.h"

namespace fusezoo {

struct Momentum {
  static constexpr int kStates = 1;
  using Own = Rates;

  double momentum;
  double dampening;
  bool nesterov;
};

FUSEZOO_DECLARE_KERNEL(merged_momentum, UpdateArgs<Momentum>)

}  // namespace fusezoo
