#include "merged_momentum/step.h"
#include "multi_tensor/update.h"

namespace fusezoo::FUSEZOO_TARGET {

void merged_momentum(Context& context, const UpdateArgs<Momentum>& args) {
  update_tensors<MomentumStep>(context, args);
}

}  // namespace fusezoo::FUSEZOO_TARGET
