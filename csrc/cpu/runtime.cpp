// The choice of instruction set, and the way to torch's thread pool.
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

void run_parallel(int64_t count, int64_t grain, RangeTask task, const void* body) {
  torch::stable::parallel_for(0, count, grain,
                              [=](int64_t begin, int64_t end) { task(begin, end, body); });
}

}  // namespace fusezoo
