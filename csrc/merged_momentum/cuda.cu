#include "merged_momentum/step.h"
#include "multi_tensor/update.cuh"

namespace fusezoo::cuda {

void merged_momentum(Context& context, const UpdateArgs<Momentum>& args) {
  update_tensors<MomentumStep>(context, args);
}

}  // namespace fusezoo::cuda
