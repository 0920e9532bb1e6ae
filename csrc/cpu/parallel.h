// Threads for kernels, which see no torch header.
#pragma once

#include "common/kernel.h"

namespace fusezoo {

using RangeTask = void (*)(int64_t begin, int64_t end, const void* body);
void run_parallel(int64_t count, int64_t grain, RangeTask task, const void* body);

namespace FUSEZOO_TARGET {

// With fewer elements than this, waking a thread costs more than it saves.
constexpr int64_t kGrainElements = 16384;

// Calls body(begin, end) on disjoint ranges that cover [0, count). The ranges depend on the
// thread count, so a result must not.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  if (count <= grain) return body(int64_t{0}, count);
  const RangeTask task = [](int64_t begin, int64_t end, const void* erased) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  run_parallel(count, grain, task, &body);
}

FUSEZOO_INLINE int64_t row_grain(int64_t width) {
  return ceil_div(kGrainElements, greater(width, 1));
}

// Calls body(row) for each row of a matrix.
template <class Body>
void parallel_rows(int64_t rows, int64_t width, const Body& body) {
  parallel_for(rows, row_grain(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

}  // namespace FUSEZOO_TARGET
}  // namespace fusezoo
