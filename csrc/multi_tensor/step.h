// The arithmetic that comes before any optimizer's, the same on the CPU and the GPU.
//
// An optimizer adds a `Step<C>`: a plain struct of one tensor's constants in the compute type C.
//   static Step of(const Rule&, const UpdateTensor<Rule>&);  // by each thread, so keep it cheap
//   void apply(V& weight, V* states, V grad) const;          // V is C, or a vector of C
// `grad` comes unscaled and clipped, `weight` is the master where there is one, and a state that
// is not kept reads as 0. A rule that counts steps adds
//   static Rule::Correction correction(const Rule&, double steps);  // once for each tensor
#pragma once

#include "multi_tensor/kernel.h"
#include "multi_tensor/rounding.h"

namespace fusezoo::FUSEZOO_TARGET {

// Calls body(param, grad, state) with a value of each one's type.
template <class Rule, class Body>
void dispatch_update(UpdateDTypes dtypes, const Body& body) {
  dispatch_residual(dtypes.param, dtypes.grad, [&](auto param, auto grad) {
    if constexpr (sizeof(param) == 2) {
      if (dtypes.state == DType::kFloat32) return body(param, grad, float{});
    }
    if constexpr (!kCountsSteps<Rule> || !std::is_same_v<decltype(param), Half>) {
      body(param, grad, param);
    }
  });
}

FUSEZOO_INLINE bool is_skipped(const Preparation& given) {
  return given.found_inf && *given.found_inf != 0;
}

template <class Step, class Rule>
FUSEZOO_KERNEL_INLINE Tally<Rule> count_step(const Rule& rule, Counter counter) {
  const float steps = *counter.steps += 1;
  return {Step::correction(rule, steps), noise_key(counter.noise_stream, steps)};
}

// What each gradient is multiplied by. A NaN norm spreads to all, as in clip_grad_norm_.
template <class C>
FUSEZOO_INLINE C grad_factor(const Preparation& given) {
  constexpr double kClipEps = 1e-6;
  double factor = given.rescale_grad;
  if (given.grad_scale) factor /= *given.grad_scale;
  if (given.grad_norm) {
    const double norm = *given.grad_norm + kClipEps;
    if (!(norm <= given.max_grad_norm)) factor *= given.max_grad_norm / norm;
  }
  return static_cast<C>(factor);
}

template <class C>
FUSEZOO_INLINE C learning_rate(const Rates& rates) {
  return static_cast<C>(rates.device_lr ? *rates.device_lr : rates.lr);
}

}  // namespace fusezoo::FUSEZOO_TARGET
