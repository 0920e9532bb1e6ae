// For the CPU alone: on a GPU, attention is torch's.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>

#include "attention/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

using Sizes = std::array<int64_t, 4>;

bool is_boolean(const Tensor& tensor) {
  return tensor.scalar_type() == torch::headeronly::ScalarType::Bool;
}

Heads heads_of(const Tensor& tensor, const Sizes& expected, bool is_mask = false) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.dim() == 4, "fusezoo: expected a 4-d CPU tensor");
  const bool boolean = is_mask && is_boolean(tensor);
  const DType dtype = boolean ? DType::kFloat32 : float_dtype_of(tensor);
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  Sizes steps;
  for (int dim = 0; dim < 4; ++dim) {
    STD_TORCH_CHECK(sizes[dim] == expected[dim] || (is_mask && sizes[dim] == 1),
                    "fusezoo: the shapes of this call's tensors do not match");
    steps[dim] = sizes[dim] == 1 ? 0 : strides[dim] * (boolean ? 1 : size_of(dtype));
  }
  char* data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return {data, steps[0], steps[1], steps[2], steps[3], dtype};
}

// Has `like`'s batch, heads and rows in the same order in memory, so that the reshapes around an
// attention stay views. The fake in ops/attention/kernels.py has to agree.
Tensor empty_in_order(Call& call, const Tensor& like, int64_t width, Heads& heads) {
  const Shape given = like.strides();
  std::array<int, 3> order{0, 1, 2};
  for (int outer = 0; outer < 2; ++outer) {
    for (int inner = outer + 1; inner < 3; ++inner) {
      if (given[outer] && given[inner] && given[order[outer]] < given[order[inner]]) {
        std::swap(order[outer], order[inner]);
      }
    }
  }
  const Sizes sizes{like.size(0), like.size(1), like.size(2), width};
  Sizes strides{0, 0, 0, 1};
  int64_t step = std::max<int64_t>(width, 1);
  for (int place = 2; place >= 0; --place) {
    strides[order[place]] = step;
    step *= std::max<int64_t>(sizes[order[place]], 1);
  }
  int32_t dtype;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(4, sizes.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), -1, &handle));
  Tensor tensor(handle);
  heads = heads_of(tensor, sizes);
  call.note_buffer(heads.data, tensor.numel() * size_of(heads.dtype), Call::Access::kFill);
  return tensor;
}

Attention arguments(Call& call, const Tensor& query, const Tensor& key, const Tensor& value,
                    const OptionalTensor& mask, const OptionalTensor& seed, double p, bool causal,
                    std::optional<double> scale) {
  STD_TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4,
                  "fusezoo: expected a 4-d CPU tensor");
  Attention args{};
  args.batches = query.size(0);
  args.key_heads = key.size(1);
  args.group = args.key_heads ? query.size(1) / args.key_heads : 0;
  args.queries = query.size(2);
  args.keys = key.size(2);
  args.width = query.size(3);
  args.value_width = value.size(3);
  const int64_t heads = args.key_heads * args.group;
  args.query = heads_of(query, {args.batches, heads, args.queries, args.width});
  args.key = heads_of(key, {args.batches, args.key_heads, args.keys, args.width});
  args.value = heads_of(value, {args.batches, args.key_heads, args.keys, args.value_width});
  if (mask) args.mask = heads_of(*mask, {args.batches, heads, args.queries, args.keys}, true);
  args.mask_is_boolean = mask && is_boolean(*mask);
  args.causal = causal;
  args.scale = scale ? *scale : 1 / __builtin_sqrt(std::max<int64_t>(args.width, 1));
  args.drops = seed.has_value();
  if (seed) args.seed = *static_cast<const uint64_t*>(call.input(*seed, 1, DType::kInt64).data);
  args.threshold = static_cast<uint32_t>(std::clamp(p * 0x1p32, 0.0, 0x1p32 - 1));
  args.keep_scale = !seed ? 1 : p < 1 ? 1 / (1 - p) : 0;
  args.threads = torch::stable::get_num_threads();
  return args;
}

std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const OptionalTensor& mask, const OptionalTensor& seed, double p,
                                   bool causal, std::optional<double> scale,
                                   bool keeps_statistics) {
  Call call(query);
  Attention args = arguments(call, query, key, value, mask, seed, p, causal, scale);
  const Tensor output = empty_in_order(call, query, args.value_width, args.output);
  const Output statistics = call.output({args.batches, query.size(1), args.queries, 2},
                                        compute_dtype(args.query.dtype), keeps_statistics);
  args.statistics = statistics.array.data;
  FUSEZOO_RUN(call, attention_forward, args);
  return {output, statistics.tensor};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad_output, const Tensor& query, const Tensor& key, const Tensor& value,
    const OptionalTensor& mask, const OptionalTensor& seed, const OptionalTensor& output,
    const OptionalTensor& statistics, double p, bool causal, std::optional<double> scale,
    bool wants_scores) {
  Call call(query);
  Attention args = arguments(call, query, key, value, mask, seed, p, causal, scale);
  Sizes sizes{args.batches, query.size(1), args.queries, args.value_width};
  args.grad_output = heads_of(grad_output, sizes);
  if (output && statistics) {
    args.output = heads_of(*output, sizes);
    const int64_t count = 2 * sizes[0] * sizes[1] * sizes[2];
    args.statistics =
        const_cast<void*>(call.input(*statistics, count, compute_dtype(args.query.dtype)).data);
  }
  sizes[3] = args.keys;
  const Output scores =
      call.output({sizes.data(), 4}, compute_dtype(args.query.dtype), wants_scores);
  if (wants_scores) args.grad_scores = heads_of(scores.tensor, sizes);
  const std::tuple grads{empty_in_order(call, query, args.width, args.grad_query),
                         empty_in_order(call, key, args.width, args.grad_key),
                         empty_in_order(call, value, args.value_width, args.grad_value),
                         scores.tensor};
  FUSEZOO_RUN(call, attention_backward, args);
  return grads;
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("attention_forward", TORCH_BOX(&forward));
  m.impl("attention_backward", TORCH_BOX(&backward));
}

}  // namespace fusezoo
