#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "rotary/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

Tensor with_dense_rows(const Tensor& tensor) {
  const bool is_dense = tensor.sizes().back() < 2 || tensor.strides().back() == 1;
  return is_dense ? tensor : torch::stable::contiguous(tensor);
}

// `tensor` as it broadcasts to the dimensions `dims` of `shape`.
SteppedRows stepped(Call& call, const Tensor& tensor, Shape shape, const std::vector<int>& dims) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  const int missing = shape.size() - sizes.size();
  int64_t extent = tensor.numel() ? sizes.back() : 0;
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) {
    STD_TORCH_CHECK(sizes[dim] == 1 || sizes[dim] == shape[dim + missing],
                    "fusezoo: the tables do not broadcast to the input");
    if (extent) extent += (sizes[dim] - 1) * strides[dim];
  }
  SteppedRows rows{{tensor.const_data_ptr(), float_dtype_of(tensor)}};
  for (size_t k = 0; k < dims.size(); ++k) {
    const int own = dims[k] - missing;
    rows.steps[k] = own < 0 || sizes[own] == 1 ? 0 : strides[own];
  }
  call.note_buffer(rows.data, extent * size_of(rows.dtype), Call::Access::kRead);
  return rows;
}

// `order` lists the leading dimensions as they are to lie in the output, outermost first.
Tensor rotate(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved,
              bool per_feature, bool transposed, std::vector<int64_t> order) {
  Call call(input);
  const Shape shape = input.sizes();
  const int rank = shape.size();
  STD_TORCH_CHECK(rank <= kRotaryDims + 1 && int(order.size()) == rank - 1,
                  "fusezoo: the input's rank is too high, or not that of the order");
  for (const Tensor* table : {&cos, &sin}) {
    STD_TORCH_CHECK(table->device() == input.device(),
                    "fusezoo: the tensors of one call must be on one device");
    STD_TORCH_CHECK(table->dim() > 0 && table->dim() <= rank && dtype_of(*table) == dtype_of(cos) &&
                        table->sizes().back() == cos.sizes().back(),
                    "fusezoo: the tables do not match each other or the input");
  }
  const int64_t width = shape.back(), turned = cos.sizes().back() * (per_feature ? 1 : 2);
  STD_TORCH_CHECK(turned % 2 == 0 && turned <= width, "fusezoo: the tables do not fit a row");
  check_residual_dtypes(float_dtype_of(input), float_dtype_of(cos));

  Rotary args{{},    {},         {},          {},          {1, 1, 1, 1},
              width, turned / 2, interleaved, per_feature, transposed};
  std::vector<int> dims;  // those longer than 1, innermost first
  std::vector<int64_t> strides(rank, 0);
  int64_t stride = std::max<int64_t>(width, 1);
  strides.back() = 1;
  for (int place = rank - 2; place >= 0; --place) {
    const int64_t dim = order[place];
    STD_TORCH_CHECK(0 <= dim && dim < rank && !strides[dim],
                    "fusezoo: the order is no permutation");
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
    if (shape[dim] == 1) continue;
    args.sizes[dims.size()] = shape[dim];
    dims.push_back(dim);
  }

  const Tensor dense[] = {with_dense_rows(input), with_dense_rows(cos), with_dense_rows(sin)};
  args.input = stepped(call, dense[0], shape, dims);
  args.cos = stepped(call, dense[1], shape, dims);
  args.sin = stepped(call, dense[2], shape, dims);

  int32_t dtype, device_type;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(input.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(input.get(), &device_type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank, shape.data(), strides.data(), dtype,
                                                  device_type, call.device, &handle));
  Tensor output(handle);
  args.output = {output.mutable_data_ptr(), args.input.dtype};
  call.note_buffer(args.output.data, output.numel() * size_of(args.output.dtype),
                   Call::Access::kFill);
  FUSEZOO_RUN(call, rotary, args);
  return output;
}

}  // namespace

FUSEZOO_IMPLEMENT(m) { m.impl("rotary", TORCH_BOX(&rotate)); }

}  // namespace fusezoo
