#include "bias_gelu/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

Tensor forward(const Tensor& input, const OptionalTensor& bias, bool tanh_form) {
  Call call(input);
  const Rows rows(input, 1);
  const Output output = call.output(input.sizes(), float_dtype_of(input));
  const BiasGeluForward args{call.rows(input, rows, output.array.dtype),
                             call.parameter(bias, rows.width),
                             output.array,
                             rows.count,
                             rows.width,
                             tanh_form};
  FUSEZOO_RUN(call, bias_gelu_forward, args);
  return output.tensor;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& input,
                                    const OptionalTensor& bias, bool tanh_form) {
  Call call(input);
  const Rows rows(input, 1);
  const DType dtype = float_dtype_of(input);
  const Output grad_input = call.output(input.sizes(), dtype);
  const Output grad_bias = call.gradient_of(bias, rows.width);
  const BiasGeluBackward args{call.rows(grad_output, rows, dtype),
                              call.rows(input, rows, dtype),
                              call.parameter(bias, rows.width),
                              grad_input.array,
                              grad_bias.array,
                              rows.count,
                              rows.width,
                              tanh_form};
  FUSEZOO_RUN(call, bias_gelu_backward, args);
  return {grad_input.tensor, grad_bias.tensor};
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("bias_gelu_forward", TORCH_BOX(&forward));
  m.impl("bias_gelu_backward", TORCH_BOX(&backward));
}

}  // namespace fusezoo
