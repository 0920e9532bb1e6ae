// The update of many tensors by any optimizer's rule, and the norm of many gradients. Each tensor
// is a flat run of elements. The tables are in host memory; what they point to is on the kernel's
// device.
//
// A Rule holds the settings that all tensors share. `Rule::kStates` is how many tensors of state a
// parameter may have, and `Rule::Own` holds the settings that each parameter has for itself: Rates,
// or CountedRates if it counts its steps. Such a rule also states the `Correction` that follows
// from a count.
#pragma once

#include "common/kernel.h"

namespace fusezoo {

struct Rates {
  double lr;
  const double* device_lr;  // replaces lr, if not null
  double weight_decay;
};

struct Counter {
  float* steps;
  uint32_t noise_stream;  // tells this parameter's random bits from those of the others
};

// What follows from a parameter's count, this step included.
template <class Rule>
struct Tally {
  typename Rule::Correction correction;
  uint32_t noise_key;
};

template <class Rule>
struct CountedRates : Rates {
  const Tally<Rule>* tally;
};

template <class Rule>
constexpr bool kCountsSteps = !std::is_same_v<typename Rule::Own, Rates>;

// A rule that counts steps has 16-bit state only in bfloat16, and only when it rounds that state
// and the parameter stochastically.
template <class Rule, class State>
constexpr bool kRoundsStochastically = kCountsSteps<Rule> && std::is_same_v<State, BFloat16>;

template <class Rule>
struct UpdateTensor {
  void* param;
  const void* grad;
  void* states[Rule::kStates];  // null from the first that is not kept
  float* master;                // null, unless the parameter has 16 bits and a master weight
  int64_t count;
  typename Rule::Own own;
};

// One dtype for all three, but that a 16-bit parameter may have either of the others in float32.
struct UpdateDTypes {
  DType param, grad, state;
};

template <class Rule>
struct UpdateSlot {
  UpdateTensor<Rule> tensor;
  UpdateDTypes dtypes;
};

// What happens to a weight and its gradient before any rule sees them.
struct Preparation {
  double rescale_grad;
  double max_grad_norm;
  const double* grad_norm;  // null: no clipping
  const float* grad_scale;  // null: 1
  const float* found_inf;   // not null and not zero: write nothing
  bool follow_params;       // a parameter that is not its master, rounded, replaces that master
};

template <class Rule>
struct UpdateArgs {
  const UpdateSlot<Rule>* slots;  // none is empty, and what is written does not overlap
  int64_t slot_count;
  const Counter* counters;  // of every parameter, also an empty one, if the rule counts steps
  Tally<Rule>* tallies;     // room on the device, one for each counter
  int64_t counter_count;
  Preparation preparation;
  Rule rule;
};

struct Gradient {
  ConstArray values;
  int64_t count;
};

struct GradientNormArgs {
  const Gradient* gradients;  // none is empty
  int64_t gradient_count;
  double* norm;
};

FUSEZOO_DECLARE_KERNEL(gradient_norm, GradientNormArgs)

}  // namespace fusezoo
