// The bridge from torch tensors to a kernel's raw arrays, on the stable ABI alone.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

#include "common/kernel.h"

namespace fusezoo {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

DType dtype_of(const Tensor& tensor);
// As dtype_of, but refuses all except the four float types.
DType float_dtype_of(const Tensor& tensor);
int64_t size_of(DType dtype);
inline DType compute_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// A tensor seen as a matrix whose rows are its last `dims` dimensions.
struct Rows {
  Rows(const Tensor& tensor, int64_t dims);
  Rows(int64_t count, int64_t width) : count(count), width(width) {}
  int64_t count = 1;
  int64_t width = 1;
};

// Refuses a pair of dtypes that dispatch_residual has no kernel for.
void check_residual_dtypes(DType branch, DType stream);

// A tensor that an op returns, and the array through which its kernel fills it. An output that
// is not wanted has a null array, and reaches Python as None.
struct Output {
  Tensor tensor;
  Array array;
};

// One op call. It checks each tensor on its way to the kernel and keeps temporaries alive. Each
// target derives its `Call` from this.
class TensorCall : public Context {
 public:
  enum class Kernels { kCpu, kGpu };

  explicit TensorCall(const Tensor& on_device, Kernels kernels = Kernels::kCpu);
  TensorCall(const TensorCall&) = delete;
  virtual ~TensorCall() = default;

  bool for_gpu() const { return kernels_ == Kernels::kGpu; }

  // A dense view or copy of `tensor`, which must be on this device and hold `numel` elements.
  ConstArray input(const Tensor& tensor, int64_t numel);
  ConstArray input(const Tensor& tensor, int64_t numel, DType dtype);
  // As input, for a matrix of this `shape`. It is copied only if it is no ConstRows as it lies.
  ConstRows rows(const Tensor& tensor, Rows shape, DType dtype);
  // Whether a kernel can write rows straight into this contiguous tensor.
  bool is_aligned(const Tensor& tensor) const;
  // As input, for a tensor of any float dtype that may be absent.
  ConstArray parameter(const OptionalTensor& tensor, int64_t numel);
  // A contiguous tensor that the kernel updates in place.
  Array in_place(const Tensor& tensor, int64_t numel, DType dtype);

  Output output(Shape shape, DType dtype, bool wanted = true);
  // An output with the shape and dtype of `parameter`, if that is there. It must hold `numel`
  // elements.
  Output gradient_of(const OptionalTensor& parameter, int64_t numel);

  void* scratch(int64_t bytes) override;

  enum class Access { kRead, kUpdate, kFill };
  // Hears of every buffer that a kernel gets. An op that takes a pointer by itself reports it here.
  virtual void note_buffer(const void* /*data*/, int64_t /*bytes*/, Access) {}

 private:
  void check(const Tensor& tensor, int64_t numel) const;

  int32_t device_type_;
  Kernels kernels_;
  std::vector<Tensor> temporaries_;
};

}  // namespace fusezoo
