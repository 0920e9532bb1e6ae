// The arithmetic of one row, on vectors or scalars. Include cpu/simd.h or cuda/scalar.cuh first.
//
// The target stays out of the sum of exponentials. So a confident row's loss and gradient, which
// are what the other classes add up to, keep their relative accuracy.
#pragma once

#include <math.h>

#include "common/math.h"
#include "cross_entropy/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

template <class C>
constexpr C kLowest = sizeof(C) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;
// exp of this is the smallest normal number, or just above it.
template <class C>
constexpr C kLeastExponent = sizeof(C) == 4 ? -87.33 : -708.39;

// exp(a) for a <= 0, or zero below `cutoff`. NaN passes.
template <class C, class V>
FUSEZOO_KERNEL_INLINE V exp_above(V a, V cutoff) {
  return if_less(a, cutoff, V{}, exponential<C>(if_less(a, cutoff, cutoff, a), V{}));
}

template <class V>
struct Capped {
  V value, slope;
};

// cap * tanh(x / cap). Near zero, where 1 - exp cancels, it takes Lambert's continued fraction.
template <class C, class V>
FUSEZOO_KERNEL_INLINE Capped<V> capped(V x, C cap, C inverse_cap) {
  const V one = constant<C, V>(1), near = constant<C, V>(0.35);
  const V a = magnitude(x) * constant<C, V>(inverse_cap), square = a * a;
  const V decay = exp_above<C>(a * constant<C, V>(-2), constant<C, V>(kLeastExponent<C>));
  const V inverse =
      divide(one, if_less(a, near, polynomial<C>(square, 135135, 62370, 3150, 28), one + decay));
  const V tanh =
      inverse * if_less(a, near, a * polynomial<C>(square, 135135, 17325, 378, 1), one - decay);
  const V slope =
      if_less(a, near, mul_add(-tanh, tanh, one), constant<C, V>(4) * decay * inverse * inverse);
  return {if_less(x, V{}, -tanh, tanh) * constant<C, V>(cap), slope};
}

// Over the classes other than the target. The last two serve label smoothing.
template <class F>
struct Others {
  F top;     // the largest logit
  F sum;     // of exp(logit - top)
  F spread;  // of weight / classes * (the target's logit - logit)
  F weight;  // of weight / classes
};

// The gradient is `factor * exp(logit - shift) - smoothing * weight / classes`, and at the target
// `own`, before the cap's slope.
template <class F>
struct Statistics {
  F shift, factor, own;
};

template <class F>
struct Outcome {
  F loss;
  Statistics<F> statistics;
};

template <class F>
FUSEZOO_KERNEL_INLINE Outcome<F> conclude(Others<F> others, F logit, F weight, F smoothing,
                                          F classes) {
  const bool leads = logit >= others.top;
  // Only a row of nothing but -inf has no largest logit.
  const F shift = leads || others.sum == 0 ? logit : others.top;
  const F own = exp(logit - shift),
          rest = others.sum == 0 ? 0 : others.sum * exp(others.top - shift);
  const F inverse = 1 / (own + rest);
  const F surprise = (shift - logit) + log1p(leads ? rest : (rest - 1) + own);
  const F hard = (1 - smoothing) * weight;
  if (smoothing == 0) return {hard * surprise, {shift, hard * inverse, -hard * rest * inverse}};

  const F share = weight / classes, mean_weight = others.weight + share;
  const F total = hard + smoothing * mean_weight;
  return {total * surprise + (logit < kLowest<F> ? 0 : smoothing * others.spread),
          {shift, total * inverse,
           (smoothing * others.weight * own - (hard + smoothing * share) * rest) * inverse}};
}

}  // namespace fusezoo::FUSEZOO_TARGET
