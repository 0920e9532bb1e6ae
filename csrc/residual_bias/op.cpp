#include <torch/csrc/stable/ops.h>

#include "residual_bias/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

Alpha alpha_of(Call& call, double value, const OptionalTensor& tensor) {
  if (!tensor) return {value, nullptr};
  return {value, static_cast<const double*>(call.input(*tensor, 1, DType::kFloat64).data)};
}

void add_into(Call& call, Array output, const Tensor& input, const Tensor& residual,
              const OptionalTensor& bias, Alpha alpha) {
  const Rows rows(input, 1);
  check_residual_dtypes(float_dtype_of(input), output.dtype);
  const ResidualBiasForward args{call.rows(input, rows, float_dtype_of(input)),
                                 call.rows(residual, rows, output.dtype),
                                 call.parameter(bias, rows.width),
                                 alpha,
                                 output,
                                 rows.count,
                                 rows.width};
  FUSEZOO_RUN(call, residual_bias_forward, args);
}

Tensor forward(const Tensor& input, const Tensor& residual, const OptionalTensor& bias,
               double alpha, const OptionalTensor& alpha_tensor) {
  Call call(input);
  const Output output = call.output(input.sizes(), float_dtype_of(residual));
  add_into(call, output.array, input, residual, bias, alpha_of(call, alpha, alpha_tensor));
  return output.tensor;
}

void forward_into(Tensor output, const Tensor& input, const Tensor& residual,
                  const OptionalTensor& bias, double alpha, const OptionalTensor& alpha_tensor) {
  Call call(input);
  const Array array = call.in_place(output, input.numel(), float_dtype_of(residual));
  if (!call.is_aligned(output)) {
    torch::stable::copy_(output, forward(input, residual, bias, alpha, alpha_tensor));
    return;
  }
  add_into(call, array, input, residual, bias, alpha_of(call, alpha, alpha_tensor));
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output,
                                            const OptionalTensor& residual,
                                            const OptionalTensor& bias, double alpha,
                                            const OptionalTensor& alpha_tensor,
                                            bool want_residual) {
  Call call(grad_output);
  const Rows rows(grad_output, 1);
  const DType dtype = float_dtype_of(grad_output);
  const Output grad_residual = call.output(grad_output.sizes(), dtype, want_residual);
  const Output grad_bias = call.gradient_of(bias, rows.width);
  const Output grad_alpha = call.output({rows.width}, DType::kFloat64, residual.has_value());
  const ResidualBiasBackward args{call.rows(grad_output, rows, dtype),
                                  residual ? call.rows(*residual, rows, dtype) : ConstRows{},
                                  alpha_of(call, alpha, alpha_tensor),
                                  grad_residual.array,
                                  grad_bias.array,
                                  grad_alpha.array,
                                  rows.count,
                                  rows.width};
  FUSEZOO_RUN(call, residual_bias_backward, args);
  return {grad_residual.tensor, grad_bias.tensor, grad_alpha.tensor};
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("residual_bias_forward", TORCH_BOX(&forward));
  m.impl("residual_bias_into", TORCH_BOX(&forward_into));
  m.impl("residual_bias_backward", TORCH_BOX(&backward));
}

}  // namespace fusezoo
