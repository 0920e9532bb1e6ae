#include "merged_momentum/kernel.h"
#include "multi_tensor/intake.h"
#include "target.h"

namespace fusezoo {
namespace {

bool try_merged_momentum_(StableListHandle params, StableListHandle grads, StableListHandle states,
                          StableListHandle masters, std::vector<int64_t> master_owners,
                          std::vector<double> lrs, OptionalTensor device_lrs,
                          std::vector<double> weight_decays, bool follow_params,
                          double rescale_grad, double max_grad_norm, OptionalTensor grad_norm,
                          OptionalTensor grad_scale, OptionalTensor found_inf, double momentum,
                          double dampening, bool nesterov) {
  const UpdateLists lists(params, grads, states, masters, std::move(master_owners));
  const Tensor first = lists.front();
  if (!lists.are_on_device_of(first)) return false;
  Call call(first);
  const auto rates = rates_by_position(call, lists.size(), lrs, device_lrs, weight_decays);
  const auto slots = lists.slots<Momentum>(call, follow_params, rates);
  if (!slots) return false;

  const UpdateArgs<Momentum> args{slots->data(),
                                  static_cast<int64_t>(slots->size()),
                                  preparation_of(call, follow_params, rescale_grad, max_grad_norm,
                                                 grad_norm, grad_scale, found_inf),
                                  {momentum, dampening, nesterov}};
  FUSEZOO_RUN(call, merged_momentum, args);
  return true;
}

}  // namespace

FUSEZOO_IMPLEMENT(m) { m.impl("try_merged_momentum_", TORCH_BOX(&try_merged_momentum_)); }

}  // namespace fusezoo
