#include "dropout/keep_mask.h"
#include "norm/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

Norm norm_of(Call& call, const Tensor& input, int64_t dims, const OptionalTensor& weight,
             double weight_offset, double eps, bool rms) {
  const Rows rows(input, dims);
  return {call.parameter(weight, rows.width), weight_offset, eps, rms, rows.count, rows.width};
}

int64_t statistics_count(const Norm& norm) { return norm.rows * (norm.rms ? 1 : 2); }

ConstRows rows_of(Call& call, const Norm& norm, const Tensor& tensor, DType dtype) {
  return call.rows(tensor, {norm.rows, norm.width}, dtype);
}

// Under autocast on a GPU, torch's norms give float32.
DType output_dtype(const Call& call, DType input, bool widen) {
  STD_TORCH_CHECK(!widen || call.for_gpu(), "fusezoo: only the GPU kernels widen a norm's output");
  return widen ? compute_dtype(input) : input;
}

// What both forward ops return, and the arguments that fill it.
struct Normalized {
  Normalized(Call& call, const Norm& norm, Shape shape, ConstRows input,
             const OptionalTensor& norm_bias, bool widen)
      : output(call.output(shape, output_dtype(call, input.dtype, widen))),
        statistics(call.output({statistics_count(norm)}, compute_dtype(input.dtype))),
        args{norm, input, call.parameter(norm_bias, norm.width), output.array,
             statistics.array.data} {}

  Output output, statistics;
  NormForward args;
};

// The same for both backward ops.
struct Gradients {
  Gradients(Call& call, const Norm& norm, const Tensor& grad_output, const Tensor& x,
            const Tensor& statistics, const OptionalTensor& scale, const OptionalTensor& shift)
      : input(call.output(x.sizes(), float_dtype_of(x))),
        weight(call.gradient_of(scale, norm.width)),
        norm_bias(call.gradient_of(shift, norm.width)),
        args{norm,
             rows_of(
                 call, norm, grad_output,
                 output_dtype(call, input.array.dtype, dtype_of(grad_output) != input.array.dtype)),
             rows_of(call, norm, x, input.array.dtype),
             call.input(statistics, statistics_count(norm), compute_dtype(input.array.dtype)).data,
             input.array,
             weight.array,
             norm_bias.array} {}

  Output input, weight, norm_bias;
  NormBackward args;
};

std::tuple<Tensor, Tensor> forward(const Tensor& input, const OptionalTensor& weight,
                                   const OptionalTensor& bias, int64_t dims, double weight_offset,
                                   double eps, bool rms, bool widen) {
  Call call(input);
  const Norm norm = norm_of(call, input, dims, weight, weight_offset, eps, rms);
  const Normalized result(call, norm, input.sizes(),
                          rows_of(call, norm, input, float_dtype_of(input)), bias, widen);
  FUSEZOO_RUN(call, norm_forward, result.args);
  return {result.output.tensor, result.statistics.tensor};
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& input,
                                            const Tensor& statistics, const OptionalTensor& weight,
                                            const OptionalTensor& bias, int64_t dims,
                                            double weight_offset, double eps, bool rms) {
  Call call(input);
  const Gradients grads(call, norm_of(call, input, dims, weight, weight_offset, eps, rms),
                        grad_output, input, statistics, weight, bias);
  FUSEZOO_RUN(call, norm_backward, grads.args);
  return {grads.input.tensor, grads.weight.tensor, grads.norm_bias.tensor};
}

std::tuple<Tensor, Tensor, Tensor> residual_forward(const Tensor& input, const Tensor& residual,
                                                    const OptionalTensor& bias,
                                                    const OptionalTensor& weight,
                                                    const OptionalTensor& norm_bias,
                                                    const OptionalTensor& mask, double alpha,
                                                    double p, double eps, bool rms, bool widen) {
  Call call(input);
  const int64_t numel = input.numel();
  const DType dtype = float_dtype_of(residual);
  check_residual_dtypes(float_dtype_of(input), dtype);
  const Norm norm = norm_of(call, input, 1, weight, 0, eps, rms);
  const Output sum = call.output(input.sizes(), dtype);
  const Normalized result(call, norm, input.sizes(), {{sum.array.data, dtype}}, norm_bias, widen);
  const ResidualNormForward args{result.args,
                                 rows_of(call, norm, input, float_dtype_of(input)),
                                 rows_of(call, norm, residual, dtype),
                                 call.parameter(bias, norm.width),
                                 keep_mask(call, mask, numel, p),
                                 alpha,
                                 sum.array};
  FUSEZOO_RUN(call, residual_norm_forward, args);
  return {result.output.tensor, sum.tensor, result.statistics.tensor};
}

// Without `input_dtype`, the input's gradient equals the residual's and is not returned.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> residual_backward(
    const Tensor& grad_output, const OptionalTensor& grad_sum, const Tensor& sum,
    const Tensor& statistics, const OptionalTensor& bias, const OptionalTensor& weight,
    const OptionalTensor& norm_bias, const OptionalTensor& mask,
    std::optional<torch::headeronly::ScalarType> input_dtype, double alpha, double p, double eps,
    bool rms) {
  Call call(sum);
  const int64_t numel = sum.numel();
  const DType dtype = float_dtype_of(sum);
  using torch::headeronly::ScalarType;
  const DType branch_dtype = input_dtype == ScalarType::Half       ? DType::kFloat16
                             : input_dtype == ScalarType::BFloat16 ? DType::kBFloat16
                                                                   : dtype;
  check_residual_dtypes(branch_dtype, dtype);
  const Norm norm = norm_of(call, sum, 1, weight, 0, eps, rms);
  const Gradients grads(call, norm, grad_output, sum, statistics, weight, norm_bias);
  const Output grad_branch = call.output(sum.sizes(), branch_dtype, input_dtype.has_value());
  const Output grad_bias = call.gradient_of(bias, norm.width);
  const ResidualNormBackward args{grads.args,
                                  grad_sum ? rows_of(call, norm, *grad_sum, dtype) : ConstRows{},
                                  keep_mask(call, mask, numel, p),
                                  alpha,
                                  grad_branch.array,
                                  grad_bias.array};
  FUSEZOO_RUN(call, residual_norm_backward, args);
  return {grad_branch.tensor, grads.input.tensor, grad_bias.tensor, grads.weight.tensor,
          grads.norm_bias.tensor};
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("norm_forward", TORCH_BOX(&forward));
  m.impl("norm_backward", TORCH_BOX(&backward));
  m.impl("residual_norm_forward", TORCH_BOX(&residual_forward));
  m.impl("residual_norm_backward", TORCH_BOX(&residual_backward));
}

}  // namespace fusezoo
