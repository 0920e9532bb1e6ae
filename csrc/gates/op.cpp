#include "gates/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

// As call.rows, but a CPU kernel too reads evenly spaced rows where they lie.
ConstRows spaced_rows(Call& call, const Tensor& tensor, Rows shape, DType dtype) {
  if (call.for_gpu() || tensor.is_contiguous()) return call.rows(tensor, shape, dtype);
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  bool is_spaced = strides.back() == 1 && sizes.back() == shape.width &&
                   tensor.numel() == shape.count * shape.width && dtype_of(tensor) == dtype;
  int64_t stride = 0, rows = 1;
  for (size_t dim = sizes.size() - 1; dim-- > 0;) {
    if (rows == 1) stride = strides[dim];
    is_spaced &= sizes[dim] == 1 || strides[dim] == stride * rows;
    rows *= sizes[dim];
  }
  if (!is_spaced) return call.rows(tensor, shape, dtype);
  return {{tensor.const_data_ptr(), dtype}, stride - shape.width};
}

// Without `up`, each row of `gate` holds the gate and then up.
struct Operands {
  Operands(Call& call, const Tensor& gate_tensor, const OptionalTensor& up_tensor, int64_t kind)
      : sizes(gate_tensor.sizes().begin(), gate_tensor.sizes().end()),
        shape(gate_tensor, 1),
        dtype(float_dtype_of(gate_tensor)),
        activation(static_cast<Activation>(kind)),
        gate(spaced_rows(call, gate_tensor, shape, dtype)) {
    STD_TORCH_CHECK(0 <= kind && kind <= 2, "fusezoo: no gate has the activation ", kind);
    if (up_tensor) {
      up = spaced_rows(call, *up_tensor, shape, dtype);
      return;
    }
    STD_TORCH_CHECK(shape.width % (2 * kLongestSpan) == 0,
                    "fusezoo: the halves of a joint gate must be a multiple of 8 wide");
    sizes.back() = shape.width /= 2;
    gate.gap += shape.width;
    up = gate;
    up.data = static_cast<const char*>(gate.data) + half_bytes();
  }

  int64_t half_bytes() const { return shape.width * size_of(dtype); }

  std::vector<int64_t> sizes;  // of the output
  Rows shape;
  DType dtype;
  Activation activation;
  ConstRows gate, up;
};

Tensor forward(const Tensor& gate, const OptionalTensor& up, int64_t activation) {
  Call call(gate);
  const Operands in(call, gate, up, activation);
  const Output output = call.output(in.sizes, in.dtype);
  const GateForward args{in.gate,        in.up,          output.array,
                         in.shape.count, in.shape.width, in.activation};
  FUSEZOO_RUN(call, gate_forward, args);
  return output.tensor;
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& gate,
                                            const OptionalTensor& up, int64_t activation,
                                            bool wants_output) {
  Call call(gate);
  const Operands in(call, gate, up, activation);
  const Output grad_gate = call.output(gate.sizes(), in.dtype);
  Output grad_up = call.output(in.sizes, in.dtype, up.has_value());
  if (!up) grad_up.array.data = static_cast<char*>(grad_gate.array.data) + in.half_bytes();
  const Output output = call.output(in.sizes, in.dtype, wants_output);
  const GateBackward args{spaced_rows(call, grad_output, in.shape, in.dtype),
                          in.gate,
                          in.up,
                          grad_gate.array,
                          grad_up.array,
                          output.array,
                          up ? 0 : in.shape.width,
                          in.shape.count,
                          in.shape.width,
                          in.activation};
  FUSEZOO_RUN(call, gate_backward, args);
  return {grad_gate.tensor, grad_up.tensor, output.tensor};
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("gate_forward", TORCH_BOX(&forward));
  m.impl("gate_backward", TORCH_BOX(&backward));
}

}  // namespace fusezoo
