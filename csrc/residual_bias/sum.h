// The residual sum, on vectors or scalars. Include cpu/simd.h or cuda/scalar.cuh first.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// keep * (input + bias) + alpha * residual, where `keep` counts only under kDropout.
// Floats that are summed as doubles cannot overflow, and may turn kMayOverflow off.
template <bool kDropout, bool kMayOverflow = true, class V>
FUSEZOO_KERNEL_INLINE V residual_sum(V input, V bias, V keep, V alpha, V residual) {
  const auto sum_of = [&](V x, V b, V r) {
    return kDropout ? mul_add(alpha, r, (x + b) * keep) : mul_add(alpha, r, x) + b;
  };
  const V sum = sum_of(input, bias, residual);
  if (!kMayOverflow || __builtin_expect(all_finite(sum), true)) return sum;
  // A partial sum may overflow where the whole does not.
  const V scaled = sum_of(input * 0x1p-32f, bias * 0x1p-32f, residual * 0x1p-32f);
  return sum * 0 == 0 ? sum : scaled * 0x1p32f;
}

}  // namespace fusezoo::FUSEZOO_TARGET
