// Reads a span's share of a dropout mask.
#pragma once

#include "cuda/span.cuh"
#include "dropout/kernel.h"

namespace fusezoo::cuda {

// A span starts at a multiple of its length, so one word has all of its bits.
template <class At>
__device__ __forceinline__ uint32_t keep_bits(const KeepMask& keep, At span) {
  return keep.words && span.present() ? keep.words[span.offset >> 5] >> (span.offset & 31) : ~0u;
}

template <class C>
__device__ __forceinline__ C keep_factor(uint32_t bits, int i, C scale) {
  return bits >> i & 1 ? scale : 0;
}

}  // namespace fusezoo::cuda
