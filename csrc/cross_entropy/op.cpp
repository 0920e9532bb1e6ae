#include <limits>

#include "cross_entropy/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

// All that the kernels' arguments have in common, but for the logits' address.
CrossEntropy problem(Call& call, const Tensor& logits, const Tensor& target,
                     const OptionalTensor& weight, int64_t ignore_index, double smoothing,
                     double cap) {
  const Rows rows(logits, 1);
  const DType wide = compute_dtype(float_dtype_of(logits));
  const auto* targets =
      static_cast<const int64_t*>(call.input(target, rows.count, DType::kInt64).data);
  for (int64_t row = 0; row < rows.count && !call.for_gpu(); ++row) {
    STD_TORCH_CHECK(
        targets[row] == ignore_index || (0 <= targets[row] && targets[row] < rows.width),
        "cross_entropy: target ", targets[row], " is out of range for ", rows.width,
        " classes, and is not ignore_index");
  }
  const void* weights = weight ? call.input(*weight, rows.width, wide).data : nullptr;
  CrossEntropy args{{}, targets, weights, rows.count, rows.width, ignore_index, smoothing, cap};
  args.floor = wide == DType::kFloat32 ? std::numeric_limits<float>::min()
                                       : std::numeric_limits<double>::min();
  return args;
}

std::tuple<Tensor, Tensor> forward(const Tensor& logits, const Tensor& target,
                                   const OptionalTensor& weight, int64_t ignore_index,
                                   double smoothing, double cap) {
  Call call(logits);
  CrossEntropy args = problem(call, logits, target, weight, ignore_index, smoothing, cap);
  const DType dtype = dtype_of(logits), wide = compute_dtype(dtype);
  const Output losses = call.output({args.rows}, wide);
  const Output statistics = call.output({args.rows, kCrossEntropyStatistics}, wide);
  args.logits = call.rows(logits, {args.rows, args.classes}, dtype);
  args.losses = losses.array.data;
  args.statistics = statistics.array.data;
  FUSEZOO_RUN(call, cross_entropy_forward, args);
  return {losses.tensor, statistics.tensor};
}

Tensor backward(const Tensor& grad_losses, const Tensor& statistics, const Tensor& logits,
                const Tensor& target, const OptionalTensor& weight, int64_t ignore_index,
                double smoothing, double cap) {
  Call call(logits);
  CrossEntropy args = problem(call, logits, target, weight, ignore_index, smoothing, cap);
  const DType dtype = dtype_of(logits), wide = compute_dtype(dtype);
  const Output grad_logits = call.output(logits.sizes(), dtype);
  args.logits = call.rows(logits, {args.rows, args.classes}, dtype);
  args.known_statistics = call.input(statistics, args.rows * kCrossEntropyStatistics, wide).data;
  args.grad_losses = call.input(grad_losses, args.rows, wide).data;
  args.grad_logits = grad_logits.array;
  FUSEZOO_RUN(call, cross_entropy_backward, args);
  return grad_logits.tensor;
}

// Returns the losses. The gradient goes to the 16-bit `narrow`, or else over the logits. Terms
// below `boost` times the smallest normal number may become zero.
Tensor both(const Tensor& grad_losses, double boost, const OptionalTensor& narrow,
            const Tensor& logits, const Tensor& target, const OptionalTensor& weight,
            int64_t ignore_index, double smoothing, double cap) {
  Call call(logits);
  CrossEntropy args = problem(call, logits, target, weight, ignore_index, smoothing, cap);
  const Tensor& grad = narrow ? *narrow : logits;
  const DType dtype = dtype_of(logits), wide = compute_dtype(dtype);
  check_residual_dtypes(float_dtype_of(grad), dtype);
  STD_TORCH_CHECK(call.is_aligned(grad), "fusezoo: the gradient must start on 16 bytes");
  const Output losses = call.output({args.rows}, wide);
  args.grad_logits = call.in_place(grad, args.rows * args.classes, dtype_of(grad));
  args.logits = narrow ? call.rows(logits, {args.rows, args.classes}, dtype)
                       : ConstRows{{args.grad_logits.data, dtype}};
  args.losses = losses.array.data;
  args.grad_losses = call.input(grad_losses, args.rows, wide).data;
  args.floor *= boost;
  FUSEZOO_RUN(call, cross_entropy_both, args);
  return losses.tensor;
}

// As `empty`, but on huge pages where a kernel's output would be.
Tensor scratch(const Tensor& like, int64_t rows, int64_t columns) {
  return Call(like).output({rows, columns}, float_dtype_of(like)).tensor;
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("cross_entropy_forward", TORCH_BOX(&forward));
  m.impl("cross_entropy_backward", TORCH_BOX(&backward));
  m.impl("cross_entropy_both", TORCH_BOX(&both));
  m.impl("cross_entropy_scratch", TORCH_BOX(&scratch));
}

}  // namespace fusezoo
