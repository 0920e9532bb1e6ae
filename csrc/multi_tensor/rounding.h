// Stochastic rounding to bfloat16. U is uint32_t on a GPU and a vector of them on a CPU. The same
// bits are defined in plain torch by ops/_multi_tensor/rounding.py.
#pragma once

#include "common/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// MurmurHash3's finalizer: a bijection in which each bit of the input flips half of the output's.
template <class U>
FUSEZOO_INLINE U scrambled(U bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
  return bits ^ bits >> 16;
}

// The random bits of element i in this step are scrambled(key + i).
FUSEZOO_INLINE uint32_t noise_key(uint32_t stream, float steps) {
  return scrambled(scrambled(stream) + static_cast<uint32_t>(steps));
}

// An element's weight draws as tensor 0, and its states from 1 on. Any two of the first three draws
// are independent. Later ones repeat the third, so that a state which is a copy of that stays one.
template <class U>
FUSEZOO_INLINE U draw(U random, int tensor) {
  return tensor == 0 ? random >> 16 : (tensor == 1 ? random : random ^ random >> 16) & 0xffffu;
}

// From the bits of a float to those of a bfloat16, away from zero as often as the dropped bits say.
// From the largest bfloat16 on they are only dropped: a carry would make infinity, or unmake NaN.
template <class U, class V>
FUSEZOO_INLINE U rounded_stochastically(U bits, V magnitude, U drawn) {
  return (bits + (magnitude < 0x1.fep127f ? drawn : U{})) >> 16;
}

}  // namespace fusezoo::FUSEZOO_TARGET
