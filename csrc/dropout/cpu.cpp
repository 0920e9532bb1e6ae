#include "cpu/rows.h"
#include "dropout/kernel.h"
#include "dropout/philox.h"
#include "dropout/word_ops.h"

namespace fusezoo::FUSEZOO_TARGET {

void dropout_mask(Context&, const DropoutMask& args) {
  constexpr int64_t kWords = kLanes<uint32_t>;
  parallel_rows(ceil_div(args.count, kWords), kWords * 32, [&](int64_t group) {
    const int64_t first = group * kWords;
    const Words low = (Words)lane_numbers<float>() + static_cast<uint32_t>(first);
    const Words high = Words{} + static_cast<uint32_t>(first >> 32);
    const Words words = keep_word<WordOps>(low, high, *args.seed, args.threshold);
    if (first + kWords <= args.count) return store(args.words + first, words);
    store(args.words + first, words, FirstLanes{static_cast<int>(args.count - first)});
  });
}

void dropout_apply(Context& context, const DropoutApply& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    using C = ComputeType<T>;
    parallel_runs<C>(context, 1, args.rows * args.width, {},
                     [&](int64_t offset, int64_t count, const C*) {
                       const T* input = static_cast<const T*>(args.input.data) + offset;
                       T* output = static_cast<T*>(args.output.data) + offset;
                       const KeepMask keep = args.keep;
                       const Vec<C> scale = splat<C>(keep.scale);
                       for_each_vector<C>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
                         prefetch_ahead(input + i);
                         prefetch_ahead(output + i);
                         const Vec<C> factor = where_bits(keep.bits_at(offset + i), scale);
                         store(output + i, load<C>(input + i, lanes) * factor, lanes);
                       });
                     });
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
