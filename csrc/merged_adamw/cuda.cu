#include "multi_tensor/update.cuh"
// After the scalar operations, which it uses.
#include "merged_adamw/step.h"

namespace fusezoo::cuda {

void merged_adamw(Context& context, const UpdateArgs<AdamW>& args) {
  update_tensors<AdamWStep>(context, args);
}

}  // namespace fusezoo::cuda
