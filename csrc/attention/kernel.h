#pragma once

#include "common/kernel.h"

namespace fusezoo {

// A (batch, head, row, column) tensor as it lies. Steps are in bytes, and 0 where it broadcasts.
struct Heads {
  char* data = nullptr;  // null if it is absent, or not wanted
  int64_t batch = 0, head = 0, row = 0, column = 0;
  DType dtype = DType::kFloat32;
};

struct Attention {
  int64_t batches, key_heads, group;  // `group` heads of queries share each head of keys
  int64_t queries, keys, width, value_width;
  Heads query, key, value, mask;
  Heads output, grad_output;
  // If forward keeps each row's maximum and total here, backward also takes the output.
  void* statistics;
  bool mask_is_boolean, causal;
  double scale;
  // The weights are dropped as dropout_mask would drop a contiguous tensor of them.
  bool drops;
  uint64_t seed;
  uint32_t threshold;
  double keep_scale;
  int64_t threads;
  Heads grad_query, grad_key, grad_value, grad_scores;  // backward fills these
};

FUSEZOO_DECLARE_KERNEL(attention_forward, Attention)
FUSEZOO_DECLARE_KERNEL(attention_backward, Attention)

}  // namespace fusezoo
