// What CPU kernels need of the system: the instruction set, huge pages and torch's thread pool.
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <cstdlib>
#include <string_view>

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

#if defined(MADV_HUGEPAGE) && defined(__GLIBC__)
namespace {

// Whether glibc mapped this block for itself, and will unmap it when it is freed. Such a block
// starts just past a page boundary, and the two words before it hold its distance from there and
// its size with a flag. Another allocator's block does not pass for one.
bool is_mapped_alone(uintptr_t address, size_t bytes) {
  constexpr size_t kPage = 4096, kLargestPage = 65536, kHeader = 2 * sizeof(size_t), kIsMapped = 2;
  if (address % kPage < kHeader) return false;
  const size_t* const header = reinterpret_cast<const size_t*>(address - kHeader);
  const size_t lead = header[0], mapped = lead + header[1] - kIsMapped;
  return lead + kHeader == address % kPage && mapped % kPage == 0 && mapped > bytes &&
         mapped - bytes <= 2 * kLargestPage;
}

bool huge_pages_wanted() {
  static const bool wanted = [] {
    const char* const setting = std::getenv("FUSEZOO_HUGE_PAGES");
    return !setting || std::string_view(setting) != "0";
  }();
  return wanted;
}

}  // namespace

// Faulting a freshly mapped output in 4 KB at a time takes longer than the kernel. On the heap the
// advice would outlive the tensor, and swell whatever came to lie there next.
void Call::note_buffer(const void* data, int64_t bytes, Access access) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (access != Access::kFill || bytes < int64_t{2 * kHugePage}) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  if (!huge_pages_wanted() || !is_mapped_alone(address, bytes)) return;
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage,
                  end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}
#else
void Call::note_buffer(const void*, int64_t, Access) {}
#endif

void run_parallel(int64_t count, int64_t grain, RangeTask task, const void* body) {
  torch::stable::parallel_for(0, count, grain,
                              [=](int64_t begin, int64_t end) { task(begin, end, body); });
}

}  // namespace fusezoo
