// Counts kernel calls, so that tests and reports can prove which path ran.
#pragma once

#include <atomic>
#include <cstdint>

#define FUSEZOO_EXPORT extern "C" __attribute__((visibility("default")))

namespace fusezoo {

// Give it static storage: it links itself into the list that fusezoo_kernel_calls reports.
struct CallCounter {
  CallCounter(const char* kernel, const char* backend);
  void count() { calls.fetch_add(1, std::memory_order_relaxed); }

  const char* kernel;
  const char* backend;
  std::atomic<int64_t> calls{0};
  CallCounter* next;
};

}  // namespace fusezoo
