// Mask words from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
// Written over U, which is uint32_t on a GPU and a vector of them on a CPU.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// `Ops` gives multiply(a, constant, high, low), any(bits), and kDraws: how many counters to take
// through the rounds together, which hides the latency of each.
template <class Ops, class U>
FUSEZOO_KERNEL_INLINE void philox(U (&counters)[Ops::kDraws][4], uint64_t seed) {
  uint32_t key0 = static_cast<uint32_t>(seed), key1 = static_cast<uint32_t>(seed >> 32);
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
    for (auto& x : counters) {
      U high0, low0, high1, low1;
      Ops::multiply(x[0], 0xD2511F53u, high0, low0);
      Ops::multiply(x[2], 0xCD9E8D57u, high1, low1);
      x[0] = high1 ^ x[1] ^ key0;
      x[1] = low1;
      x[2] = high0 ^ x[3] ^ key1;
      x[3] = low0;
    }
  }
}

// Compares the 32-bit random numbers of a word's 32 elements with `threshold`, one bit of all of
// them at a time, highest first. Each bit settles half of the elements, so the comparison is exact
// after about a third of the draws, and stopping early never changes the result.
template <class Ops, class U>
FUSEZOO_KERNEL_INLINE U keep_word(U index_low, U index_high, uint64_t seed, uint32_t threshold) {
  U above{}, tied = ~U{};
  for (uint32_t draw = 0; threshold != 0 && Ops::any(tied);) {
    U draws[Ops::kDraws][4];
    for (auto& counter : draws) {
      counter[0] = index_low;
      counter[1] = index_high;
      counter[2] = U{} + draw++;
      counter[3] = U{};
    }
    philox<Ops>(draws, seed);
    for (const auto& planes : draws) {
      for (const U& plane : planes) {
        const uint32_t bit = 0u - (threshold >> 31);
        above |= tied & plane & ~bit;
        tied &= ~(plane ^ bit);
        threshold <<= 1;
      }
    }
  }
  return above | tied;
}

}  // namespace fusezoo::FUSEZOO_TARGET
