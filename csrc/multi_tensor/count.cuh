// Counts a step on the device, in a launch of its own: the many blocks that update one tensor could
// not both read its count and advance it.
#pragma once

#include "cuda/launch.cuh"
#include "multi_tensor/step.h"

namespace fusezoo::cuda {

// As many as fit in a launch's 4 KB of arguments, a thread for each.
constexpr int kCountersPerLaunch = 224;

struct Counters {
  Counter entries[kCountersPerLaunch];
};

template <class Step, class Rule>
__global__ void __launch_bounds__(kCountersPerLaunch)
    count_steps_kernel(const Counters counters, int count, Tally<Rule>* tallies,
                       const Preparation preparation, const Rule rule) {
  if (is_skipped(preparation) || int(threadIdx.x) >= count) return;
  tallies[threadIdx.x] = count_step<Step>(rule, counters.entries[threadIdx.x]);
}

template <class Step, class Rule>
void count_steps(Context& context, const UpdateArgs<Rule>& args) {
  for (int64_t first = 0; first < args.counter_count; first += kCountersPerLaunch) {
    const int count = lesser(args.counter_count - first, kCountersPerLaunch);
    Counters counters{};
    for (int index = 0; index < count; ++index) {
      counters.entries[index] = args.counters[first + index];
    }
    launch(context, count_steps_kernel<Step, Rule>, 1, kCountersPerLaunch, 0, counters, count,
           args.tallies + first, args.preparation, args.rule);
  }
}

}  // namespace fusezoo::cuda
