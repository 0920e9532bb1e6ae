#include <string>

#include "kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

template <void (*Kernel)(Context&, const PlantedArgs&)>
Tensor run(std::string name, const Tensor& input, int64_t knob) {
  Call call(input);
  const int64_t count = input.numel();
  const ConstArray source = call.input(input, count);
  const Output output = call.output(input.sizes(), source.dtype);
  Kernel(call, {name.c_str(), static_cast<const float*>(source.data),
                static_cast<float*>(output.array.data), count, knob});
  return output.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY(fusezoo_planted, m) {
  m.def("fault(str name, Tensor input, int knob) -> Tensor");
  m.def("primitive(str name, Tensor input, int knob) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fusezoo_planted, CPU, m) {
  m.impl("fault", TORCH_BOX(&run<cuda::planted_fault>));
  m.impl("primitive", TORCH_BOX(&run<cuda::primitive>));
}

}  // namespace fusezoo
