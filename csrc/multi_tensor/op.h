// The whole op of an optimizer, given its Rule. Its schema is in ops/_multi_tensor/kernels.py.
#pragma once

#include "multi_tensor/intake.h"
#include "target.h"

namespace fusezoo {

// `Settings` are the types of the rule's members, in order.
template <class Rule, void (*kRun)(Call&, const UpdateArgs<Rule>&), class... Settings>
bool try_update_(StableListHandle params, StableListHandle grads, StableListHandle states,
                 StableListHandle masters, std::vector<int64_t> master_owners,
                 StableListHandle counters, std::vector<int64_t> noise_streams,
                 std::vector<double> lrs, OptionalTensor device_lrs,
                 std::vector<double> weight_decays, bool follow_params, double rescale_grad,
                 double max_grad_norm, OptionalTensor grad_norm, OptionalTensor grad_scale,
                 OptionalTensor found_inf, Settings... settings) {
  const UpdateLists lists(params, grads, states, masters, std::move(master_owners), counters,
                          std::move(noise_streams));
  const Tensor first = lists.front();
  if (!lists.are_on_device_of(first)) return false;
  Call call(first);
  Intake intake(call);

  const auto rates_at = rates_by_position(call, lists.size(), lrs, device_lrs, weight_decays);
  Tally<Rule>* tallies = nullptr;
  if constexpr (kCountsSteps<Rule>) {
    tallies = static_cast<Tally<Rule>*>(call.scratch(lists.size() * sizeof(*tallies)));
  }
  const auto own_at = [&](size_t index) -> typename Rule::Own {
    if constexpr (kCountsSteps<Rule>) {
      return {rates_at(index), tallies + index};
    } else {
      return rates_at(index);
    }
  };
  const auto slots = lists.slots<Rule>(intake, follow_params, own_at);
  const auto counted = lists.counters<Rule>(intake);
  if (!slots || !counted || !intake.is_safe()) return false;

  kRun(call, {slots->data(),
              static_cast<int64_t>(slots->size()),
              counted->data(),
              tallies,
              static_cast<int64_t>(counted->size()),
              preparation_of(call, follow_params, rescale_grad, max_grad_norm, grad_norm,
                             grad_scale, found_inf),
              {settings...}});
  return true;
}

}  // namespace fusezoo
