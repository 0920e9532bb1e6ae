// What CPU kernels need of the system: the instruction set, huge pages and torch's thread pool.
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include "cpu/parallel.h"
#include "cpu/target.h"

namespace fusezoo {

FUSEZOO_EXPORT int fusezoo_best_isa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

namespace {
std::atomic<int> chosen_isa{fusezoo_best_isa()};
}

FUSEZOO_EXPORT void fusezoo_set_isa(int isa) {
  chosen_isa = std::clamp(isa, 0, fusezoo_best_isa());
}

int active_isa() { return chosen_isa.load(std::memory_order_relaxed); }

// A large output is usually freshly mapped, and faulting it in 4 KB at a time takes longer than
// the kernel. NumPy gives the same hint from the same size.
void Call::note_buffer([[maybe_unused]] const void* data, [[maybe_unused]] int64_t bytes,
                       [[maybe_unused]] Access access) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (access != Access::kFill || bytes < int64_t{2 * kHugePage}) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage,
                  end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void run_parallel(int64_t count, int64_t grain, RangeTask task, const void* body) {
  torch::stable::parallel_for(0, count, grain,
                              [=](int64_t begin, int64_t end) { task(begin, end, body); });
}

}  // namespace fusezoo
