#include "common/counters.h"

#include <string>

namespace fusezoo {
namespace {
std::atomic<CallCounter*> counters{nullptr};
}

CallCounter::CallCounter(const char* kernel, const char* backend)
    : kernel(kernel), backend(backend), next(counters.load()) {
  while (!counters.compare_exchange_weak(next, this)) {
  }
}

// One "kernel backend calls" line a counter, valid until this thread asks again.
FUSEZOO_EXPORT const char* fusezoo_kernel_calls() {
  thread_local std::string report;
  report.clear();
  for (const CallCounter* counter = counters.load(); counter; counter = counter->next) {
    report += std::string(counter->kernel) + ' ' + counter->backend + ' ' +
              std::to_string(counter->calls.load()) + '\n';
  }
  return report.c_str();
}

}  // namespace fusezoo
