// A list of tensors, read straight through the stable C ABI. A step over a thousand small tensors
// is all host work, and a std::vector<Tensor> would add a third to it in allocations alone.
#pragma once

#include <algorithm>

#include "common/call.h"

namespace fusezoo {

// A float tensor that fills one run of memory, with its dimensions in any order.
struct DenseTensor {
  AtenTensorHandle handle;
  DType dtype;
  int64_t count, rank;
  int64_t *sizes, *strides;

  int64_t bytes() const { return count * size_of(dtype); }

  // Whether element i in memory is the same element of both.
  bool has_layout_of(const DenseTensor& other) const {
    if (rank != other.rank) return false;
    for (int64_t dim = 0; dim < rank; ++dim) {
      if (sizes[dim] != other.sizes[dim]) return false;
      if (count > 0 && sizes[dim] > 1 && strides[dim] != other.strides[dim]) return false;
    }
    return true;
  }

  // Some dimension must have stride 1, another the size of that one, and so on until all is
  // covered.
  bool has_no_gaps() const {
    for (int64_t covered = 1; covered < count;) {
      int64_t dim = rank - 1;
      while (dim >= 0 && (sizes[dim] == 1 || strides[dim] != covered)) --dim;
      if (dim < 0) return false;
      covered *= sizes[dim];
    }
    return true;
  }
};

class TensorList {
 public:
  // Takes over a list from the boxed stack, and with it the handle of each tensor.
  explicit TensorList(StableListHandle list) {
    size_t size = 0;
    torch_list_size(list, &size);
    handles_.resize(size);
    for (size_t index = 0; index < size; ++index) {
      StableIValue item = 0;
      torch_list_get_item(list, index, &item);
      handles_[index] = reinterpret_cast<AtenTensorHandle>(item);
    }
    torch_delete_list(list);
  }
  TensorList(const TensorList&) = delete;
  ~TensorList() {
    for (AtenTensorHandle handle : handles_) aoti_torch_delete_tensor_object(handle);
  }

  size_t size() const { return handles_.size(); }

  Tensor front() const {
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(handles_.at(0), &handle));
    return Tensor(handle);
  }

  bool is_on_device_of(const Tensor& other) const {
    const auto wanted = device_of(other.get());
    return std::all_of(handles_.begin(), handles_.end(),
                       [&](AtenTensorHandle handle) { return device_of(handle) == wanted; });
  }

  // Nothing, unless that tensor is a dense one of floats.
  std::optional<DenseTensor> dense(size_t index) const {
    // Indexed by DType.
    static const int32_t kFloats[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                      aoti_torch_dtype_float32(), aoti_torch_dtype_float64()};
    static const int32_t kStrided = aoti_torch_layout_strided();
    const AtenTensorHandle handle = handles_[index];
    DenseTensor tensor{handle};
    int32_t code;
    // Each of these calls returns nonzero if it fails.
    if (aoti_torch_get_layout(handle, &code) || code != kStrided ||
        aoti_torch_get_dtype(handle, &code) || aoti_torch_get_numel(handle, &tensor.count) ||
        aoti_torch_get_dim(handle, &tensor.rank) || aoti_torch_get_sizes(handle, &tensor.sizes) ||
        aoti_torch_get_strides(handle, &tensor.strides)) {
      return std::nullopt;
    }
    const int32_t* const found = std::find(std::begin(kFloats), std::end(kFloats), code);
    if (found == std::end(kFloats) || !tensor.has_no_gaps()) return std::nullopt;
    tensor.dtype = static_cast<DType>(found - kFloats);
    return tensor;
  }

 private:
  static std::pair<int32_t, int32_t> device_of(AtenTensorHandle handle) {
    std::pair<int32_t, int32_t> device;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle, &device.first));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle, &device.second));
    return device;
  }

  std::vector<AtenTensorHandle> handles_;
};

}  // namespace fusezoo
