#include "multi_tensor/update.h"
// After the vector operations, which it uses.
#include "merged_adamw/step.h"

namespace fusezoo::FUSEZOO_TARGET {

void merged_adamw(Context& context, const UpdateArgs<AdamW>& args) {
  update_tensors<AdamWStep>(context, args);
}

}  // namespace fusezoo::FUSEZOO_TARGET
