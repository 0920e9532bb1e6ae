// What compiled kernels call in the emulator's runtime.
#pragma once

#include <cstddef>
#include <cstdint>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

namespace emulator {

[[gnu::const]] void* dynamic_shared_memory();

// Barriers are told apart by source line: the compiler may copy or merge their call sites.
struct Site {
  const char* file;
  int line;
};

struct BarrierCount {
  int holding, threads;
};

BarrierCount block_barrier(Site site, bool predicate);

enum class Collective { kSync, kBallot, kIndex, kUp, kDown, kXor };

uint64_t warp_collective(Collective kind, unsigned mask, uint64_t value, int lane, int width);

void check_atomic(const void* address, size_t bytes);
[[noreturn]] void trap();

}  // namespace emulator
