#pragma once

#include "common/kernel.h"

namespace fusezoo {

// Bit i % 32 of word i / 32 says whether element i of the flattened tensor is kept.
struct KeepMask {
  const uint32_t* words = nullptr;  // null keeps everything, unscaled
  int64_t count = 0;
  double scale = 1;  // what a kept element is multiplied by

  // The bits of the 32 elements from `index` on; those past the last word mean nothing.
  FUSEZOO_INLINE uint32_t bits_at(int64_t index) const {
    const int64_t word = index >> 5, next = word + (word + 1 < count);
    return (uint64_t{words[next]} << 32 | words[word]) >> (index & 31);
  }
};

struct DropoutMask {
  const uint64_t* seed;  // on the device, so that each replay of a CUDA graph has its own
  uint32_t threshold;    // an element is kept if its 32 random bits are at least this
  uint32_t* words;
  int64_t count;
};

struct DropoutApply {
  ConstRows input;
  Array output;
  int64_t rows, width;
  KeepMask keep;
};

FUSEZOO_DECLARE_KERNEL(dropout_mask, DropoutMask)
FUSEZOO_DECLARE_KERNEL(dropout_apply, DropoutApply)

}  // namespace fusezoo
