#include "attention/backward.h"
#include "attention/forward.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

using Pass = decltype(run_forward<float>);

void run_with_rescue(Context& context, const Attention& args, Pass in_float, Pass in_double) {
  const int64_t heads = args.batches * args.key_heads;
  if (heads == 0) return;
  const Spans spans(context, args);
  Failures failures(context, heads);
  if (args.query.dtype == DType::kFloat64) return in_double(context, args, spans, failures);
  in_float(context, args, spans, failures);
  if (failures.has_any()) in_double(context, args, spans, failures);
}

}  // namespace

void attention_forward(Context& context, const Attention& args) {
  run_with_rescue(context, args, run_forward<float>, run_forward<double>);
}

void attention_backward(Context& context, const Attention& args) {
  run_with_rescue(context, args, run_backward<float>, run_backward<double>);
}

}  // namespace fusezoo::FUSEZOO_TARGET
