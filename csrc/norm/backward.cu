#include "norm/backward.cuh"

namespace fusezoo::cuda {

void norm_backward(Context& context, const NormBackward& args) {
  backward<false>(context, {args, {}, {}, 1, {}, {}});
}

}  // namespace fusezoo::cuda
