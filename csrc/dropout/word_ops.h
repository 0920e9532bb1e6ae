// What philox.h needs of a CPU's vectors.
#pragma once

#include "cpu/memory.h"

namespace fusezoo::FUSEZOO_TARGET {

struct WordOps {
  static constexpr int kDraws = 3;

  static FUSEZOO_INLINE void multiply(Words a, uint32_t b, Words& high, Words& low) {
    using Pairs = Vec<uint64_t>;
    const Pairs even = multiply_low_words((Pairs)a, Pairs{} + b);
    const Pairs odd = multiply_low_words((Pairs)a >> 32, Pairs{} + b);
    const auto is_odd = (lane_numbers<float>() & 1) != 0;
    high = is_odd ? (Words)odd : (Words)(even >> 32);
    low = is_odd ? (Words)(odd << 32) : (Words)even;
  }
  static FUSEZOO_INLINE bool any(Words bits) { return FUSEZOO_TARGET::any(bits); }
};

}  // namespace fusezoo::FUSEZOO_TARGET
