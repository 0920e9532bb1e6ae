// Hands a mask tensor to a kernel, for each op that applies one.
#pragma once

#include "common/call.h"
#include "dropout/kernel.h"

namespace fusezoo {

inline int64_t mask_words(int64_t numel) { return (numel + 31) / 32; }

inline KeepMask keep_mask(TensorCall& call, const OptionalTensor& mask, int64_t numel, double p) {
  if (!mask) return {};
  const int64_t count = mask_words(numel);
  const void* words = call.input(*mask, count, DType::kInt32).data;
  return {static_cast<const uint32_t*>(words), count, p < 1 ? 1 / (1 - p) : 0};
}

}  // namespace fusezoo
