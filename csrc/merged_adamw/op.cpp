#include "multi_tensor/op.h"

#include "merged_adamw/kernel.h"

namespace fusezoo {
namespace {

void run(Call& call, const UpdateArgs<AdamW>& args) { FUSEZOO_RUN(call, merged_adamw, args); }

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("try_merged_adamw_", TORCH_BOX((&try_update_<AdamW, run, double, double, double>)));
}

}  // namespace fusezoo
