// What op.cpp needs in order to run its kernels on the CPU, in the instruction set in force.
#pragma once

#include "common/call.h"
#include "common/counters.h"

namespace fusezoo {

class Call final : public TensorCall {
 public:
  using TensorCall::TensorCall;
  void note_buffer(const void* data, int64_t bytes, Access access) override;
};

// 0 for baseline, 1 for AVX2, 2 for AVX-512.
int active_isa();

}  // namespace fusezoo

#if defined(__x86_64__)
#define FUSEZOO_VARIANTS(kernel) {baseline::kernel, avx2::kernel, avx512::kernel}
#else
#define FUSEZOO_VARIANTS(kernel) {baseline::kernel}
#endif

#define FUSEZOO_RUN(call, kernel, args)                                                  \
  do {                                                                                   \
    static constexpr decltype(&baseline::kernel) kVariants[] = FUSEZOO_VARIANTS(kernel); \
    static CallCounter counters[] = {                                                    \
        {#kernel, "baseline"}, {#kernel, "avx2"}, {#kernel, "avx512"}};                  \
    const int isa = active_isa();                                                        \
    counters[isa].count();                                                               \
    kVariants[isa](call, args);                                                          \
  } while (false)

#define FUSEZOO_IMPLEMENT(m) STABLE_TORCH_LIBRARY_IMPL(fusezoo, CPU, m)
