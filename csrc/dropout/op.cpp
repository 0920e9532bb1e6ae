#include <algorithm>

#include "dropout/keep_mask.h"
#include "target.h"

namespace fusezoo {
namespace {

Tensor draw_mask(const Tensor& like, const Tensor& seed, double p) {
  Call call(like);
  const int64_t count = mask_words(like.numel());
  const Output mask = call.output({count}, DType::kInt32);
  const DropoutMask args{static_cast<const uint64_t*>(call.input(seed, 1, DType::kInt64).data),
                         static_cast<uint32_t>(std::clamp(p * 0x1p32, 0.0, 0x1p32 - 1)),
                         static_cast<uint32_t*>(mask.array.data), count};
  FUSEZOO_RUN(call, dropout_mask, args);
  return mask.tensor;
}

Tensor apply_mask(const Tensor& input, const Tensor& mask, double p) {
  Call call(input);
  const Rows rows(input, 1);
  const Output output = call.output(input.sizes(), float_dtype_of(input));
  const DropoutApply args{call.rows(input, rows, output.array.dtype), output.array, rows.count,
                          rows.width, keep_mask(call, mask, input.numel(), p)};
  FUSEZOO_RUN(call, dropout_apply, args);
  return output.tensor;
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("dropout_mask", TORCH_BOX(&draw_mask));
  m.impl("dropout_apply", TORCH_BOX(&apply_mask));
}

}  // namespace fusezoo
