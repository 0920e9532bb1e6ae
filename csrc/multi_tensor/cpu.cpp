#include "cpu/memory.h"
#include "multi_tensor/concatenation.h"
#include "multi_tensor/kernel.h"
#include "multi_tensor/square_sum.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class T, class C = ComputeType<T>>
FUSEZOO_INLINE C sum_of_squares(const T* values, int64_t count, C scale) {
  constexpr int kChains = 4;  // independent sums, to hide the latency of an addition
  Vec<C> sums[kChains] = {};
  const auto add = [&](Vec<C>& sum, const T* source, auto lanes) FUSEZOO_LAMBDA {
    prefetch_ahead(source);
    const Vec<C> value = load<C>(source, lanes) * scale;
    sum = mul_add(value, value, sum);
  };
  for (; count >= kChains * kLanes<C>; count -= kChains * kLanes<C>) {
    for (int chain = 0; chain < kChains; ++chain, values += kLanes<C>) {
      add(sums[chain], values, AllLanes{});
    }
  }
  for_each_vector<C>(
      count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA { add(sums[0], values + i, lanes); });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

SquareSum square_sum_of(ConstArray array, int64_t offset, int64_t count) {
  SquareSum sum;
  dispatch_float(array.dtype, [&](auto type) {
    using T = decltype(type);
    const T* const values = static_cast<const T*>(array.data) + offset;
    sum = square_sum<ComputeType<T>>(
        [&](auto scale) FUSEZOO_LAMBDA { return sum_of_squares(values, count, scale); });
  });
  return sum;
}

}  // namespace

void gradient_norm(Context& context, const GradientNormArgs& args) {
  const Concatenation all(context, args.gradient_count,
                          [&](int64_t index) { return args.gradients[index].count; });
  auto* const partials = static_cast<SquareSum*>(context.scratch(all.blocks() * sizeof(SquareSum)));
  parallel_for(all.blocks(), kGrainBlocks, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      SquareSum sum{};
      all.visit(block, block + 1, [&](int64_t index, int64_t offset, int64_t count) {
        sum += square_sum_of(args.gradients[index].values, offset, count);
      });
      partials[block] = sum;
    }
  });
  SquareSum total{};
  for (int64_t block = 0; block < all.blocks(); ++block) total += partials[block];
  *args.norm = total.root();
}

}  // namespace fusezoo::FUSEZOO_TARGET
