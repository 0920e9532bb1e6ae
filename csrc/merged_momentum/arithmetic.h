// The arithmetic of the update and of the norm, the same on the CPU and the GPU.
#pragma once

#include "merged_momentum/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// Calls body(param, grad, velocity) with a value of each one's type.
template <class Body>
void dispatch_momentum(MomentumDTypes dtypes, const Body& body) {
  dispatch_residual(dtypes.param, dtypes.grad, [&](auto param, auto grad) {
    if constexpr (sizeof(param) == 2) {
      if (dtypes.velocity == DType::kFloat32) return body(param, grad, float{});
    }
    body(param, grad, param);
  });
}

FUSEZOO_INLINE bool is_skipped(const MomentumRule& rule) {
  return rule.found_inf && *rule.found_inf != 0;
}

// What each gradient is multiplied by. A NaN norm spreads to all, as in clip_grad_norm_.
template <class C>
FUSEZOO_INLINE C grad_factor(const MomentumRule& rule) {
  constexpr double kClipEps = 1e-6;
  double factor = rule.rescale_grad;
  if (rule.grad_scale) factor /= *rule.grad_scale;
  if (rule.grad_norm) {
    const double norm = *rule.grad_norm + kClipEps;
    if (!(norm <= rule.max_grad_norm)) factor *= rule.max_grad_norm / norm;
  }
  return static_cast<C>(factor);
}

// One tensor's step, in the compute type C.
template <class C>
struct Step {
  FUSEZOO_INLINE Step(const MomentumRule& rule, const MomentumTensor& tensor, C factor)
      : factor(factor),
        momentum(static_cast<C>(rule.momentum)),
        undamped(static_cast<C>(1 - rule.dampening)),
        lr(static_cast<C>(tensor.device_lr ? *tensor.device_lr : tensor.lr)),
        weight_decay(static_cast<C>(tensor.weight_decay)),
        has_velocity(tensor.velocity != nullptr),
        nesterov(rule.nesterov) {}

  // V is C or a vector of C.
  template <class V>
  FUSEZOO_INLINE void apply(V& weight, V& velocity, V grad) const {
    V step = grad * factor;
    if (weight_decay != 0) step += weight_decay * weight;  // 0 * inf must not become NaN
    if (has_velocity) {
      velocity = momentum * velocity + undamped * step;
      step = nesterov ? step + momentum * velocity : velocity;
    }
    weight -= lr * step;
  }

  C factor, momentum, undamped, lr, weight_decay;
  bool has_velocity, nesterov;
};

// A sum of squares over the whole range of double: Blue's three accumulators. `tiny` holds squares
// of values times kScale, and `huge` squares of values over kScale.
struct SquareSum {
  static constexpr double kScale = 0x1p600;
  double tiny, plain, huge;

  FUSEZOO_INLINE SquareSum operator+(const SquareSum& other) const {
    return {tiny + other.tiny, plain + other.plain, huge + other.huge};
  }
  FUSEZOO_INLINE void operator+=(const SquareSum& other) { *this = *this + other; }

  FUSEZOO_INLINE double root() const {
    if (huge != 0) return __builtin_sqrt(huge + plain / kScale / kScale) * kScale;
    if (plain != 0) return __builtin_sqrt(plain + tiny / kScale / kScale);
    return __builtin_sqrt(tiny) / kScale;
  }
};

// `sum_of(scale)` gives the sum of (x * scale)^2 in C over some elements. It is called a second
// time only if the squares left C's range.
template <class C, class SumOf>
FUSEZOO_INLINE SquareSum square_sum(const SumOf& sum_of) {
  constexpr bool kIsFloat = sizeof(C) == 4;
  constexpr C kLowest = static_cast<C>(kIsFloat ? 0x1p-80 : 0x1p-900);
  constexpr C kScale = static_cast<C>(kIsFloat ? 0x1p90 : SquareSum::kScale);
  const C sum = sum_of(C{1});
  if (sum >= kLowest && sum <= 1 / kLowest) return {0, sum, 0};
  const bool is_tiny = sum < kLowest;
  const double scaled = sum_of(is_tiny ? kScale : 1 / kScale);
  if constexpr (kIsFloat) {
    constexpr double kSquare = double{kScale} * kScale;
    return {0, scaled * (is_tiny ? 1 / kSquare : kSquare), 0};
  } else {
    return is_tiny ? SquareSum{scaled, 0, 0} : SquareSum{0, 0, scaled};
  }
}

}  // namespace fusezoo::FUSEZOO_TARGET
