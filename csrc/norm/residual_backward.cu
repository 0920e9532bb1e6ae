// Apart from backward.cu, so that the two compile side by side.
#include "norm/backward.cuh"

namespace fusezoo::cuda {

void residual_norm_backward(Context& context, const ResidualNormBackward& args) {
  backward<true>(context, args);
}

}  // namespace fusezoo::cuda
