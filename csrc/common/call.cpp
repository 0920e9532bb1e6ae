#include "common/call.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace fusezoo {
namespace {

// Indexed by DType.
const int32_t kTorchDtypes[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                aoti_torch_dtype_int32(),   aoti_torch_dtype_int64()};
constexpr int64_t kSizes[] = {2, 2, 4, 8, 4, 8};

int32_t device_type_of(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

// The one step from row to row, if the rows are dense and evenly spaced.
std::optional<int64_t> row_stride(const Tensor& tensor, int64_t width) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  std::optional<int64_t> stride;
  int64_t covered = 1, expected = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    if (covered == width) stride = expected = strides[dim];
    if (strides[dim] != expected) return {};
    covered *= sizes[dim];
    expected *= sizes[dim];
  }
  return stride;
}

}  // namespace

DType dtype_of(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  size_t index = 0;
  while (index < std::size(kTorchDtypes) && kTorchDtypes[index] != code) ++index;
  STD_TORCH_CHECK(index < std::size(kTorchDtypes), "fusezoo: no kernel takes this dtype");
  return static_cast<DType>(index);
}

DType float_dtype_of(const Tensor& tensor) {
  const DType dtype = dtype_of(tensor);
  STD_TORCH_CHECK(dtype <= DType::kFloat64, "fusezoo: expected a float tensor, got an integer one");
  return dtype;
}

int64_t size_of(DType dtype) { return kSizes[static_cast<int>(dtype)]; }

Rows::Rows(const Tensor& tensor, int64_t dims) {
  const Shape shape = tensor.sizes();
  const int64_t rank = shape.size();
  for (int64_t dim = 0; dim < rank; ++dim) (dim < rank - dims ? count : width) *= shape[dim];
}

void check_residual_dtypes(DType branch, DType stream) {
  STD_TORCH_CHECK(branch == stream || (size_of(branch) == 2 && stream == DType::kFloat32),
                  "fusezoo: the residual must have the input's dtype, or float32 over 16 bits");
}

TensorCall::TensorCall(const Tensor& on_device, Kernels kernels)
    : device_type_(device_type_of(on_device)), kernels_(kernels) {
  device = on_device.get_device_index();
}

void TensorCall::check(const Tensor& tensor, int64_t numel) const {
  STD_TORCH_CHECK(device_type_of(tensor) == device_type_ && tensor.get_device_index() == device,
                  "fusezoo: the tensors of one call must be on one device");
  STD_TORCH_CHECK(tensor.numel() == numel, "fusezoo: expected a tensor of ", numel,
                  " elements, got ", tensor.numel());
}

ConstArray TensorCall::input(const Tensor& tensor, int64_t numel) {
  check(tensor, numel);
  const Tensor& dense = tensor.is_contiguous()
                            ? tensor
                            : temporaries_.emplace_back(torch::stable::contiguous(tensor));
  const ConstArray array{dense.const_data_ptr(), dtype_of(dense)};
  note_buffer(array.data, numel * size_of(array.dtype), Access::kRead);
  return array;
}

ConstArray TensorCall::input(const Tensor& tensor, int64_t numel, DType dtype) {
  const ConstArray array = input(tensor, numel);
  STD_TORCH_CHECK(array.dtype == dtype, "fusezoo: the dtypes of this call's tensors do not match");
  return array;
}

bool TensorCall::is_aligned(const Tensor& tensor) const {
  return !for_gpu() || reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAccessBytes == 0;
}

ConstRows TensorCall::rows(const Tensor& tensor, Rows shape, DType dtype) {
  const int64_t numel = shape.count * shape.width;
  if (!for_gpu()) return {input(tensor, numel, dtype)};
  if (tensor.is_contiguous()) {
    return {
        input(is_aligned(tensor) ? tensor : temporaries_.emplace_back(torch::stable::clone(tensor)),
              numel, dtype)};
  }
  const std::optional<int64_t> stride = row_stride(tensor, shape.width);
  if (!stride || (*stride | shape.width) % kLongestSpan || !is_aligned(tensor) ||
      dtype_of(tensor) != dtype) {
    return {input(tensor, numel, dtype)};
  }
  check(tensor, numel);
  const int64_t extent = (shape.count - 1) * *stride + shape.width;
  note_buffer(tensor.const_data_ptr(), extent * size_of(dtype), Access::kRead);
  return {{tensor.const_data_ptr(), dtype}, *stride - shape.width};
}

ConstArray TensorCall::parameter(const OptionalTensor& tensor, int64_t numel) {
  return tensor ? input(*tensor, numel, float_dtype_of(*tensor)) : ConstArray{};
}

Array TensorCall::in_place(const Tensor& tensor, int64_t numel, DType dtype) {
  check(tensor, numel);
  STD_TORCH_CHECK(tensor.is_contiguous() && dtype_of(tensor) == dtype,
                  "fusezoo: a tensor written in place must be contiguous and of the right dtype");
  const Array array{tensor.mutable_data_ptr(), dtype};
  note_buffer(array.data, numel * size_of(dtype), Access::kUpdate);
  return array;
}

Output TensorCall::output(Shape shape, DType dtype, bool wanted) {
  if (!wanted) return {Tensor(), {nullptr, dtype}};
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * std::max<int64_t>(shape[dim - 1], 1);
  }
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(),
                                                  kTorchDtypes[static_cast<int>(dtype)],
                                                  device_type_, device, &handle));
  Tensor tensor(handle);
  const Array array{tensor.mutable_data_ptr(), dtype};
  note_buffer(array.data, tensor.numel() * size_of(dtype), Access::kFill);
  return {std::move(tensor), array};
}

Output TensorCall::gradient_of(const OptionalTensor& parameter, int64_t numel) {
  if (!parameter) return {};
  check(*parameter, numel);
  return output(parameter->sizes(), float_dtype_of(*parameter));
}

void* TensorCall::scratch(int64_t bytes) {
  Output memory = output({(bytes + 3) / 4}, DType::kFloat32);
  temporaries_.push_back(std::move(memory.tensor));
  return memory.array.data;
}

}  // namespace fusezoo
