// Mask words from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
// Written over U, which is uint32_t on a GPU and a vector of them on a CPU.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// `Ops` gives multiply(a, constant, high, low) and any(bits).
template <class Ops, class U>
FUSEZOO_KERNEL_INLINE void philox(U (&x)[4], uint64_t seed) {
  uint32_t key0 = static_cast<uint32_t>(seed), key1 = static_cast<uint32_t>(seed >> 32);
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
    U high0, low0, high1, low1;
    Ops::multiply(x[0], 0xD2511F53u, high0, low0);
    Ops::multiply(x[2], 0xCD9E8D57u, high1, low1);
    x[0] = high1 ^ x[1] ^ key0;
    x[1] = low1;
    x[2] = high0 ^ x[3] ^ key1;
    x[3] = low0;
  }
}

// Compares the 32-bit random numbers of a word's 32 elements with `threshold`, one bit of all of
// them at a time, highest first. Each bit settles half of the elements, so the comparison is exact
// after about a third of the draws, and stopping early never changes the result.
template <class Ops, class U>
FUSEZOO_KERNEL_INLINE U keep_word(U index_low, U index_high, uint64_t seed, uint32_t threshold) {
  U above{}, tied = ~U{};
  for (uint32_t draw = 0; threshold != 0 && Ops::any(tied); ++draw) {
    U planes[4] = {index_low, index_high, U{} + draw, U{}};
    philox<Ops>(planes, seed);
    for (int plane = 0; plane < 4; ++plane, threshold <<= 1) {
      const uint32_t bit = 0u - (threshold >> 31);
      above |= tied & planes[plane] & ~bit;
      tied &= ~(planes[plane] ^ bit);
    }
  }
  return above | tied;
}

}  // namespace fusezoo::FUSEZOO_TARGET
