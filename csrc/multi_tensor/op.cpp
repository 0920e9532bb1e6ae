#include "multi_tensor/intake.h"
#include "target.h"

namespace fusezoo {
namespace {

bool try_gradient_norm_(Tensor norm, StableListHandle grad_list) {
  const TensorList grads(grad_list);
  if (!grads.is_on_device_of(norm)) return false;
  Call call(norm);
  Intake intake(call);
  std::vector<Gradient> gradients;
  gradients.reserve(grads.size());
  for (size_t index = 0; index < grads.size(); ++index) {
    const auto grad = grads.dense(index);
    if (!grad) return false;
    if (grad->count > 0) gradients.push_back({{intake.read(*grad), grad->dtype}, grad->count});
  }
  if (!intake.is_safe()) return false;

  const GradientNormArgs args{gradients.data(), static_cast<int64_t>(gradients.size()),
                              static_cast<double*>(call.in_place(norm, 1, DType::kFloat64).data)};
  FUSEZOO_RUN(call, gradient_norm, args);
  return true;
}

}  // namespace

FUSEZOO_IMPLEMENT(m) { m.impl("try_gradient_norm_", TORCH_BOX(&try_gradient_norm_)); }

}  // namespace fusezoo
