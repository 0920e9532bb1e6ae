// The arithmetic of the update, the same on the CPU and the GPU.
#pragma once

#include <float.h>
#include <math.h>

#include "merged_adamw/kernel.h"
#include "multi_tensor/step.h"

namespace fusezoo::FUSEZOO_TARGET {

template <class C>
struct AdamWStep {
  static FUSEZOO_KERNEL_INLINE AdamW::Correction correction(const AdamW& rule, double steps) {
    const double root = sqrt(1 - pow(rule.beta2, steps));
    return {root / (1 - pow(rule.beta1, steps)), rule.eps * root};
  }

  static FUSEZOO_KERNEL_INLINE AdamWStep of(const AdamW& rule, const UpdateTensor<AdamW>& tensor) {
    constexpr double kSmallestNormal = sizeof(C) == 4 ? FLT_MIN : DBL_MIN;
    constexpr double kDwarfingEps = 1e-11;  // 1e8 times the root of any subnormal number
    const double lr = learning_rate<double>(tensor.own);
    const AdamW::Correction correction = tensor.own.tally->correction;
    return {static_cast<C>(rule.beta1),
            static_cast<C>(1 - rule.beta1),
            static_cast<C>(rule.beta2),
            static_cast<C>(1 - rule.beta2),
            static_cast<C>(lr * correction.gain),
            static_cast<C>(correction.eps),
            static_cast<C>(lr * tensor.own.weight_decay),
            static_cast<C>(rule.eps >= kDwarfingEps ? kSmallestNormal : 0),
            tensor.states[2] != nullptr};
  }

  template <class V>
  FUSEZOO_KERNEL_INLINE void apply(V& weight, V* states, V grad) const {
    V mean = mul_add(share1 - V{}, grad, beta1 * states[0]);
    V square = mul_add(share2 * grad, grad, beta2 * states[1]);
    // Without gradients, as in the row of a rare token, a moment would sink to a subnormal number
    // and stay there for good, since its decay rounds back up. Those take some CPUs far longer.
    states[0] = mean = magnitude(mean) < negligible ? V{} : mean;
    states[1] = square = square < negligible ? V{} : square;
    if (amsgrad) states[2] = square = square <= states[2] ? states[2] : square;
    // Not weight * (1 - decay): a small decay would be lost in that factor.
    const V decayed = magnitude(weight) < C(INFINITY) ? decay * weight : V{};
    weight -= mul_add(step_size - V{}, mean / (square_root(square) + eps), decayed);
  }

  C beta1, share1, beta2, share2, step_size, eps, decay, negligible;
  bool amsgrad;
};

}  // namespace fusezoo::FUSEZOO_TARGET
