// One stack for each thread of a block, reused from block to block.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include "emulator.h"

namespace emulator {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;

inline char* const stacks = [] {
  auto* memory = static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  for (int rank = 0; rank < kMaxThreads; ++rank) {
    mprotect(memory + rank * kStackBytes, kGuardBytes, PROT_NONE);
  }
  return memory;
}();

inline bool on_fiber_stack(const void* address) {
  return uintptr_t(address) - uintptr_t(stacks) < kMaxThreads * kStackBytes;
}

// A place to go back to. The compiler's own setjmp keeps three words and makes no system call.
struct Continuation {
  void* words[5];
};

[[gnu::noipa, noreturn]] inline void jump(Continuation& to) { __builtin_longjmp(to.words, 1); }

[[gnu::noipa]] inline void switch_to(Continuation& from, Continuation& to) {
  if (!__builtin_setjmp(from.words)) jump(to);
}

// As switch_to, but into the beginning of `entry`, on the stack of thread `rank`.
[[gnu::noipa]] inline void start_fiber(Continuation& from, int rank, void (*entry)()) {
  if (__builtin_setjmp(from.words)) return;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + rank * kStackBytes;
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  context.uc_stack.ss_size = kStackBytes - rank % 128 * 448;
  makecontext(&context, entry, 0);
  setcontext(&context);
}

}  // namespace emulator
