// Memory that will be needed next, for the products to prefetch a line at a time while they
// multiply. Rows of one head are often pages apart, where the hardware's prefetcher does not look.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// Evenly spaced cache lines. They need not be valid memory.
struct Lines {
  intptr_t first, step;
};

class Lookahead {
 public:
  // Forgets what has not been fetched yet.
  void reset() { next_ = end_ = row_ = offset_ = 0; }

  void add(const void* start, int64_t rows, int64_t row_step, int64_t row_bytes) {
    if (end_ == kMostRuns || rows <= 0 || row_bytes <= 0) return;
    const intptr_t address = reinterpret_cast<intptr_t>(start);
    runs_[end_++] = row_step == row_bytes
                        ? Rows{address, ceil_div(rows * row_bytes, kLine), kLine, kLine}
                        : Rows{address, rows, row_step, row_bytes};
  }

  // Goes down the rows, a line of each, and then across.
  FUSEZOO_INLINE Lines take(int64_t count) {
    if (next_ == end_) return {reinterpret_cast<intptr_t>(this), 0};
    const Rows& run = runs_[next_];
    const int64_t row = greater(lesser(row_, run.count - count), 0);
    const Lines lines{run.start + row * run.step + offset_, run.step};
    if ((row_ += count) >= run.count) {
      row_ = 0;
      if ((offset_ += kLine) >= run.bytes) offset_ = 0, ++next_;
    }
    return lines;
  }

 private:
  static constexpr int64_t kLine = 64, kMostRuns = 16;
  struct Rows {
    intptr_t start;
    int64_t count, step, bytes;
  };

  Rows runs_[kMostRuns];
  int64_t next_ = 0, end_ = 0, row_ = 0, offset_ = 0;
};

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
