// Reads a span's share of a dropout mask.
#pragma once

#include "cuda/span.cuh"
#include "dropout/kernel.h"

namespace fusezoo::cuda {

template <int N>
__device__ __forceinline__ uint32_t keep_bits(const KeepMask& keep, Span<N> span) {
  return keep.words && span.present ? keep.bits_at(span.offset) : ~0u;
}

template <class C>
__device__ __forceinline__ C keep_factor(uint32_t bits, int i, C scale) {
  return bits >> i & 1 ? scale : 0;
}

}  // namespace fusezoo::cuda
