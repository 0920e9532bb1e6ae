// CUDA's vector types, barriers, warp collectives and integer atomics.
#pragma once

#include <cstring>
#include <type_traits>

#include "emulated_device.h"

#define EMULATED_VECTORS(name, T)                            \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(double, double)

#define EMULATED_SITE emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

inline void __syncthreads(EMULATED_SITE) { emulator::block_barrier(site, false); }
inline int __syncthreads_count(int predicate, EMULATED_SITE) {
  return emulator::block_barrier(site, predicate).holding;
}
inline int __syncthreads_or(int predicate, EMULATED_SITE) {
  return __syncthreads_count(predicate, site) != 0;
}
inline int __syncthreads_and(int predicate, EMULATED_SITE) {
  const emulator::BarrierCount count = emulator::block_barrier(site, predicate);
  return count.holding == count.threads;
}

inline void __syncwarp(unsigned mask = ~0u) {
  emulator::warp_collective(emulator::Collective::kSync, mask, 0, 0, 32);
}
inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return emulator::warp_collective(emulator::Collective::kBallot, mask, predicate != 0, 0, 32);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }

#define EMULATED_SHUFFLE(name, kind)                                                       \
  template <typename T>                                                                    \
  T name(unsigned mask, T value, int lane, int width = 32) {                               \
    static_assert(std::is_arithmetic_v<T>);                                                \
    uint64_t bits = 0;                                                                     \
    memcpy(&bits, &value, sizeof(T));                                                      \
    bits = emulator::warp_collective(emulator::Collective::kind, mask, bits, lane, width); \
    memcpy(&value, &bits, sizeof(T));                                                      \
    return value;                                                                          \
  }
EMULATED_SHUFFLE(__shfl_sync, kIndex)
EMULATED_SHUFFLE(__shfl_up_sync, kUp)
EMULATED_SHUFFLE(__shfl_down_sync, kDown)
EMULATED_SHUFFLE(__shfl_xor_sync, kXor)

// Threads switch only at barriers and collectives, so a plain update is atomic.
#define EMULATED_ATOMIC(name, updated)                                                     \
  template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>                \
  __attribute__((no_sanitize("thread"))) T name(T* address, std::common_type_t<T> value) { \
    emulator::check_atomic(address, sizeof(T));                                            \
    const T old = *address;                                                                \
    *address = (updated);                                                                  \
    return old;                                                                            \
  }
EMULATED_ATOMIC(atomicAdd, old + value)
EMULATED_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicMax, old > value ? old : value)
EMULATED_ATOMIC(atomicMin, old < value ? old : value)
EMULATED_ATOMIC(atomicExch, value)

inline void __threadfence() { asm volatile("" ::: "memory"); }
[[noreturn]] inline void __trap() { emulator::trap(); }

template <typename T>
T __ldg(const T* address) {
  return *address;
}
template <typename T>
T __ldcg(const T* address) {
  return *address;
}
