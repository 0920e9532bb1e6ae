#pragma once

#include "common/kernel.h"

namespace fusezoo {

enum class Activation : int32_t { kSilu, kGelu, kGeluTanh };

// Here a CPU kernel takes rows with gaps too, of any size.
struct GateForward {
  ConstRows gate, up;
  Array output;
  int64_t rows, width;
  Activation activation;
};

struct GateBackward {
  ConstRows grad_output, gate, up;
  Array grad_gate, grad_up;
  Array output;      // of the forward pass, if it is wanted again
  int64_t grad_gap;  // after each row of either gradient
  int64_t rows, width;
  Activation activation;
};

FUSEZOO_DECLARE_KERNEL(gate_forward, GateForward)
FUSEZOO_DECLARE_KERNEL(gate_backward, GateBackward)

namespace FUSEZOO_TARGET {

// Calls `body` with a value of the float type, and with the activation as a constant.
template <class Body>
void dispatch_gate(DType dtype, Activation activation, const Body& body) {
  dispatch_float(dtype, [&](auto type) {
    switch (activation) {
      case Activation::kSilu:
        return body(type, std::integral_constant<Activation, Activation::kSilu>{});
      case Activation::kGelu:
        return body(type, std::integral_constant<Activation, Activation::kGelu>{});
      default:
        return body(type, std::integral_constant<Activation, Activation::kGeluTanh>{});
    }
  });
}

}  // namespace FUSEZOO_TARGET
}  // namespace fusezoo
