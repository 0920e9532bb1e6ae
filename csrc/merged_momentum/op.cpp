#include "multi_tensor/op.h"

#include "merged_momentum/kernel.h"

namespace fusezoo {
namespace {

void run(Call& call, const UpdateArgs<Momentum>& args) { FUSEZOO_RUN(call, merged_momentum, args); }

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("try_merged_momentum_", TORCH_BOX((&try_update_<Momentum, run, double, double, bool>)));
}

}  // namespace fusezoo
