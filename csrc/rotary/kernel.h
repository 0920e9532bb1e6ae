#pragma once

#include "common/kernel.h"

namespace fusezoo {

constexpr int kRotaryDims = 4;

// Dense rows, at any steps along the leading dimensions. A step of 0 broadcasts.
struct SteppedRows : ConstArray {
  int64_t steps[kRotaryDims] = {};
};

// (a, b) -> (a cos - b sin, b cos + a sin) for the first `pairs` pairs of each row, or with
// `transposed` that map's transpose, which gives the gradient.
struct Rotary {
  SteppedRows input, cos, sin;
  Array output;                // dense rows, in the order of `sizes`
  int64_t sizes[kRotaryDims];  // the leading dimensions, innermost first
  int64_t width, pairs;
  bool interleaved;
  bool per_feature;  // the tables are laid out like the features, and not one column a pair
  bool transposed;
};

FUSEZOO_DECLARE_KERNEL(rotary, Rotary)

}  // namespace fusezoo
