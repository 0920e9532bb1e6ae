#pragma once

#include "common/kernel.h"

namespace fusezoo {

// How many numbers a row's backward pass needs from its forward pass.
constexpr int kCrossEntropyStatistics = 3;

// One call may find the losses, the gradient, or both while a row is in the cache. All but the
// logits, the targets and the gradient are in the logits' compute type.
struct CrossEntropy {
  ConstRows logits;
  const int64_t* targets;
  const void* weights;  // one a class, or null
  int64_t rows, classes, ignore_index;
  double smoothing, cap;  // 0 for none

  void* losses = nullptr;
  void* statistics = nullptr;

  const void* known_statistics = nullptr;  // where the losses are not wanted
  const void* grad_losses = nullptr;
  Array grad_logits = {};  // may be the logits
  double floor = 0;        // smaller terms of the gradient are zero, for a CPU's sake
};

FUSEZOO_DECLARE_KERNEL(cross_entropy_forward, CrossEntropy)
FUSEZOO_DECLARE_KERNEL(cross_entropy_backward, CrossEntropy)
FUSEZOO_DECLARE_KERNEL(cross_entropy_both, CrossEntropy)

}  // namespace fusezoo
