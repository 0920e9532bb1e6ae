// Both ops either do all their work and return true, or write nothing and return false. Python
// then checks the tensors one by one, which costs too much to do before every step.
#include "merged_momentum/kernel.h"
#include "merged_momentum/tensor_list.h"
#include "target.h"

namespace fusezoo {
namespace {

using Access = TensorCall::Access;

// Gets the pointers of one call's tensors, and remembers whether the kernel can take them all.
class Intake {
 public:
  explicit Intake(TensorCall& call) : call_(call) {}

  const void* read(const DenseTensor& tensor) {
    const void* data = nullptr;
    torch_get_const_data_ptr(tensor.handle, &data);
    note(data, tensor, Access::kRead);
    return data;
  }

  void* update(const DenseTensor& tensor) {
    void* data = nullptr;
    torch_get_mutable_data_ptr(tensor.handle, &data);
    note(data, tensor, Access::kUpdate);
    const auto begin = reinterpret_cast<uintptr_t>(data);
    written_.push_back({begin, begin + tensor.bytes()});
    return data;
  }

  // Whether every tensor has memory, and no element would be written twice, which would be a race.
  bool is_safe() {
    std::sort(written_.begin(), written_.end(), [](Range a, Range b) { return a.begin < b.begin; });
    const auto overlap = [](Range a, Range b) { return a.end > b.begin; };
    return has_memory_ &&
           std::adjacent_find(written_.begin(), written_.end(), overlap) == written_.end();
  }

 private:
  void note(const void* data, const DenseTensor& tensor, Access access) {
    has_memory_ &= data != nullptr;
    if (data) call_.note_buffer(data, tensor.bytes(), access);
  }

  struct Range {
    uintptr_t begin, end;
  };
  TensorCall& call_;
  bool has_memory_ = true;
  std::vector<Range> written_;
};

bool goes_with(const std::optional<DenseTensor>& other, const DenseTensor& param) {
  return other && other->has_layout_of(param) &&
         (other->dtype == param.dtype ||
          (other->dtype == DType::kFloat32 && size_of(param.dtype) == 2));
}

template <class T>
const T* device_values(TensorCall& call, const OptionalTensor& tensor, int64_t count) {
  const DType dtype = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  return tensor ? static_cast<const T*>(call.input(*tensor, count, dtype).data) : nullptr;
}

bool try_merged_momentum_(StableListHandle param_list, StableListHandle grad_list,
                          StableListHandle velocity_list, StableListHandle master_list,
                          std::vector<int64_t> master_owners, std::vector<double> lrs,
                          OptionalTensor device_lrs, std::vector<double> weight_decays,
                          double momentum, bool nesterov, double rescale_grad, double dampening,
                          bool follow_params, double max_grad_norm, OptionalTensor grad_norm,
                          OptionalTensor grad_scale, OptionalTensor found_inf) {
  const TensorList params(param_list), grads(grad_list), velocities(velocity_list),
      masters(master_list);
  const size_t count = params.size(), lr_count = device_lrs ? device_lrs->numel() : lrs.size();
  STD_TORCH_CHECK(count > 0 && grads.size() == count &&
                      (velocities.size() == 0 || velocities.size() == count) &&
                      masters.size() == master_owners.size() &&
                      (lr_count == 1 || lr_count == count) &&
                      (weight_decays.size() == 1 || weight_decays.size() == count),
                  "fusezoo: the lists of a momentum update do not match in length");
  const Tensor first = params.front();
  for (const TensorList* list : {&params, &grads, &velocities, &masters}) {
    if (!list->is_on_device_of(first)) return false;
  }
  Call call(first);
  Intake intake(call);
  const double* const device_lr = device_values<double>(call, device_lrs, lr_count);

  std::vector<MomentumSlot> slots;
  slots.reserve(count);
  size_t masters_seen = 0;
  for (size_t index = 0; index < count; ++index) {
    const auto param = params.dense(index), grad = grads.dense(index);
    if (!param || !goes_with(grad, *param)) return false;

    std::optional<DenseTensor> velocity, master;
    if (velocities.size() > 0) {
      velocity = velocities.dense(index);
      if (!goes_with(velocity, *param)) return false;
    }
    if (masters_seen < masters.size() && master_owners[masters_seen] == int64_t(index)) {
      master = masters.dense(masters_seen++);
      if (!goes_with(master, *param) || master->dtype == param->dtype) return false;
    } else if (follow_params && size_of(param->dtype) == 2) {
      return false;
    }
    if (param->count == 0) continue;

    const size_t lr_index = lr_count == 1 ? 0 : index;
    const MomentumTensor tensor{intake.update(*param),
                                intake.read(*grad),
                                velocity ? intake.update(*velocity) : nullptr,
                                master ? static_cast<float*>(intake.update(*master)) : nullptr,
                                param->count,
                                device_lr ? 0 : lrs[lr_index],
                                device_lr ? device_lr + lr_index : nullptr,
                                weight_decays[weight_decays.size() == 1 ? 0 : index]};
    slots.push_back({tensor, {param->dtype, grad->dtype, (velocity ? velocity : param)->dtype}});
  }
  STD_TORCH_CHECK(masters_seen == masters.size(), "fusezoo: master_owners must be ascending");
  if (!intake.is_safe()) return false;

  const MomentumRule rule{momentum,
                          dampening,
                          rescale_grad,
                          max_grad_norm,
                          device_values<double>(call, grad_norm, 1),
                          device_values<float>(call, grad_scale, 1),
                          device_values<float>(call, found_inf, 1),
                          nesterov,
                          follow_params};
  const MomentumArgs args{slots.data(), static_cast<int64_t>(slots.size()), rule};
  FUSEZOO_RUN(call, merged_momentum, args);
  return true;
}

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

FUSEZOO_IMPLEMENT(m) {
  m.impl("try_merged_momentum_", TORCH_BOX(&try_merged_momentum_));
  m.impl("try_gradient_norm_", TORCH_BOX(&try_gradient_norm_));
}

}  // namespace fusezoo
