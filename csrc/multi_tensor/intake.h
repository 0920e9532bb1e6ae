// From the lists of an op's call to a kernel's table.
//
// Such an op either does all its work and returns true, or writes nothing and returns false. Python
// then checks the tensors one by one, which costs too much to do before every step.
#pragma once

#include "multi_tensor/kernel.h"
#include "multi_tensor/tensor_list.h"

namespace fusezoo {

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
  using Access = TensorCall::Access;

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

template <class T>
const T* device_values(TensorCall& call, const OptionalTensor& tensor, int64_t count) {
  const DType dtype = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  return tensor ? static_cast<const T*>(call.input(*tensor, count, dtype).data) : nullptr;
}

inline Preparation preparation_of(TensorCall& call, bool follow_params, double rescale_grad,
                                  double max_grad_norm, const OptionalTensor& grad_norm,
                                  const OptionalTensor& grad_scale,
                                  const OptionalTensor& found_inf) {
  return {rescale_grad,
          max_grad_norm,
          device_values<double>(call, grad_norm, 1),
          device_values<float>(call, grad_scale, 1),
          device_values<float>(call, found_inf, 1),
          follow_params};
}

// Gives a function from a parameter's position to its Rates. Each list holds one value or `count`,
// and must outlive the function.
inline auto rates_by_position(TensorCall& call, size_t count, const std::vector<double>& lrs,
                              const OptionalTensor& device_lrs, const std::vector<double>& decays) {
  const size_t lr_count = device_lrs ? device_lrs->numel() : lrs.size();
  STD_TORCH_CHECK(
      (lr_count == 1 || lr_count == count) && (decays.size() == 1 || decays.size() == count),
      "fusezoo: the rates of an update do not match its parameters in number");
  const double* const device_lr = device_values<double>(call, device_lrs, lr_count);
  return [&lrs, &decays, device_lr, lr_count](size_t index) {
    const size_t lr_index = lr_count == 1 ? 0 : index;
    return Rates{device_lr ? 0 : lrs[lr_index], device_lr ? device_lr + lr_index : nullptr,
                 decays[decays.size() == 1 ? 0 : index]};
  };
}

// The tensors of an update. `states` holds the first state of every parameter, then the second, for
// as many as are kept. `master_owners` says whose each master is. There are no `noise_streams`
// unless 16-bit parameters are rounded stochastically.
class UpdateLists {
 public:
  UpdateLists(StableListHandle params, StableListHandle grads, StableListHandle states,
              StableListHandle masters, std::vector<int64_t> master_owners,
              StableListHandle counters, std::vector<int64_t> noise_streams)
      : params_(params),
        grads_(grads),
        states_(states),
        masters_(masters),
        counters_(counters),
        owners_(std::move(master_owners)),
        streams_(std::move(noise_streams)) {
    STD_TORCH_CHECK(size() > 0 && grads_.size() == size() && states_.size() % size() == 0 &&
                        masters_.size() == owners_.size() &&
                        (streams_.empty() || streams_.size() == size()),
                    "fusezoo: the lists of an update do not match in length");
  }

  size_t size() const { return params_.size(); }
  Tensor front() const { return params_.front(); }

  bool are_on_device_of(const Tensor& other) const {
    return params_.is_on_device_of(other) && grads_.is_on_device_of(other) &&
           states_.is_on_device_of(other) && masters_.is_on_device_of(other) &&
           counters_.is_on_device_of(other);
  }

  // A slot for each parameter that is not empty, or nothing if the kernel cannot take them all.
  template <class Rule, class OwnAt>
  std::optional<std::vector<UpdateSlot<Rule>>> slots(Intake& intake, bool need_masters,
                                                     const OwnAt& own_at) const {
    const size_t kept = states_.size() / size();
    STD_TORCH_CHECK(kept <= Rule::kStates, "fusezoo: an update got more states than its rule has");
    std::vector<UpdateSlot<Rule>> slots;
    slots.reserve(size());
    size_t masters_seen = 0;
    for (size_t index = 0; index < size(); ++index) {
      const auto param = params_.dense(index), grad = grads_.dense(index);
      if (!param || !goes_with(grad, *param)) return std::nullopt;

      std::optional<DenseTensor> states[Rule::kStates], master;
      for (size_t k = 0; k < kept; ++k) {
        states[k] = states_.dense(k * size() + index);
        if (!goes_with(states[k], *param) || states[k]->dtype != states[0]->dtype)
          return std::nullopt;
      }
      if (masters_seen < owners_.size() && owners_[masters_seen] == int64_t(index)) {
        master = masters_.dense(masters_seen++);
        if (!goes_with(master, *param) || master->dtype == param->dtype) return std::nullopt;
      } else if (need_masters && size_of(param->dtype) == 2) {
        return std::nullopt;
      }
      const UpdateDTypes dtypes{param->dtype, grad->dtype, (kept ? states[0] : param)->dtype};
      if (kCountsSteps<Rule> && !suits_rounding(dtypes, master.has_value())) return std::nullopt;
      if (param->count == 0) continue;

      UpdateTensor<Rule> tensor{intake.update(*param), intake.read(*grad), {}, nullptr,
                                param->count,          own_at(index)};
      for (size_t k = 0; k < kept; ++k) tensor.states[k] = intake.update(*states[k]);
      if (master) tensor.master = static_cast<float*>(intake.update(*master));
      slots.push_back({tensor, dtypes});
    }
    STD_TORCH_CHECK(masters_seen == masters_.size(), "fusezoo: master_owners must be ascending");
    return slots;
  }

  // Nothing, unless each is a single float32.
  template <class Rule>
  std::optional<std::vector<Counter>> counters(Intake& intake) const {
    STD_TORCH_CHECK(counters_.size() == (kCountsSteps<Rule> ? size() : 0),
                    "fusezoo: the step counts of an update do not match its parameters in number");
    std::vector<Counter> counters(counters_.size());
    for (size_t index = 0; index < counters.size(); ++index) {
      const auto steps = counters_.dense(index);
      if (!steps || steps->count != 1 || steps->dtype != DType::kFloat32) return std::nullopt;
      counters[index] = {static_cast<float*>(intake.update(*steps)),
                         static_cast<uint32_t>(streams_.empty() ? 0 : streams_[index])};
    }
    return counters;
  }

 private:
  bool suits_rounding(UpdateDTypes dtypes, bool has_master) const {
    if (size_of(dtypes.param) > 2) return true;
    if (streams_.empty()) return dtypes.state == DType::kFloat32;
    return dtypes.state == DType::kBFloat16 && !has_master;
  }

  static bool goes_with(const std::optional<DenseTensor>& other, const DenseTensor& param) {
    return other && other->has_layout_of(param) &&
           (other->dtype == param.dtype ||
            (other->dtype == DType::kFloat32 && size_of(param.dtype) == 2));
  }

  TensorList params_, grads_, states_, masters_, counters_;
  std::vector<int64_t> owners_, streams_;
};

}  // namespace fusezoo
