// The arithmetic of the update, the same on the CPU and the GPU.
#pragma once

#include "merged_momentum/kernel.h"
#include "multi_tensor/step.h"

namespace fusezoo::FUSEZOO_TARGET {

template <class C>
struct MomentumStep {
  static FUSEZOO_INLINE MomentumStep of(const Momentum& rule,
                                        const UpdateTensor<Momentum>& tensor) {
    return {static_cast<C>(rule.momentum), static_cast<C>(1 - rule.dampening),
            learning_rate<C>(tensor.own),  static_cast<C>(tensor.own.weight_decay),
            tensor.states[0] != nullptr,   rule.nesterov};
  }

  template <class V>
  FUSEZOO_INLINE void apply(V& weight, V* states, V step) const {
    if (weight_decay != 0) step += weight_decay * weight;  // 0 * inf must not become NaN
    if (has_velocity) {
      V& velocity = states[0];
      velocity = momentum * velocity + undamped * step;
      step = nesterov ? step + momentum * velocity : velocity;
    }
    weight -= lr * step;
  }

  C momentum, undamped, lr, weight_decay;
  bool has_velocity, nesterov;
};

}  // namespace fusezoo::FUSEZOO_TARGET
