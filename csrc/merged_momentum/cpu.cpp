#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "merged_momentum/arithmetic.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// All tensors laid end to end, so that threads share the elements evenly whatever the sizes.
class Concatenation {
 public:
  static constexpr int64_t kBlock = 4096;

  template <class CountOf>
  Concatenation(Context& context, int64_t tensors, const CountOf& count_of)
      : tensors_(tensors), spans_(static_cast<Span*>(context.scratch(tensors * sizeof(Span)))) {
    for (int64_t index = 0; index < tensors; ++index) {
      spans_[index] = {size_, size_ + count_of(index)};
      size_ = round_up(spans_[index].end, 64);  // a block then never cuts through a vector
    }
  }

  int64_t blocks() const { return ceil_div(size_, kBlock); }

  // Calls body(tensor, offset, count) for each part of a tensor that lies in the blocks.
  template <class Body>
  void visit(int64_t first_block, int64_t end_block, const Body& body) const {
    const int64_t begin = first_block * kBlock, end = end_block * kBlock;
    int64_t index = 0;
    for (int64_t beyond = tensors_; index < beyond;) {
      const int64_t middle = (index + beyond) / 2;
      spans_[middle].end <= begin ? index = middle + 1 : beyond = middle;
    }
    for (; index < tensors_ && spans_[index].begin < end; ++index) {
      const Span span = spans_[index];
      const int64_t from = greater(span.begin, begin);
      body(index, from - span.begin, lesser(span.end, end) - from);
    }
  }

 private:
  struct Span {
    int64_t begin, end;
  };
  int64_t tensors_;
  Span* spans_;
  int64_t size_ = 0;
};

constexpr int64_t kGrainBlocks = kGrainElements / Concatenation::kBlock;

template <class P, class G, class V>
void update(const MomentumRule& rule, const MomentumTensor& tensor, int64_t offset, int64_t count) {
  using C = ComputeType<P>;
  const Step<C> step(rule, tensor, grad_factor<C>(rule));
  const bool follow_params = rule.follow_params;
  P* const param = static_cast<P*>(tensor.param) + offset;
  const G* const grad = static_cast<const G*>(tensor.grad) + offset;
  V* const velocity = tensor.velocity ? static_cast<V*>(tensor.velocity) + offset : nullptr;
  float* const master = tensor.master ? tensor.master + offset : nullptr;

  for_each_vector<C>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
    prefetch_ahead(param + i);
    prefetch_ahead(grad + i);
    if (velocity) prefetch_ahead(velocity + i);
    Vec<C> weight = load<C>(param + i, lanes), moving{};
    if constexpr (sizeof(P) == 2) {
      if (master) {
        prefetch_ahead(master + i);
        const Vec<C> precise = load<C>(master + i, lanes);
        if (follow_params) {
          weight = decode(encode(precise, P{}), P{}) == weight ? precise : weight;
        } else {
          weight = precise;
        }
      }
    }
    if (velocity) moving = load<C>(velocity + i, lanes);
    step.apply(weight, moving, load<C>(grad + i, lanes));
    if (velocity) store(velocity + i, moving, lanes);
    if constexpr (sizeof(P) == 2) {
      if (master) store(master + i, weight, lanes);
    }
    store(param + i, weight, lanes);
  });
}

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

void merged_momentum(Context& context, const MomentumArgs& args) {
  if (is_skipped(args.rule)) return;
  const Concatenation all(context, args.slot_count,
                          [&](int64_t index) { return args.slots[index].tensor.count; });
  parallel_for(all.blocks(), kGrainBlocks, [&](int64_t begin, int64_t end) {
    all.visit(begin, end, [&](int64_t index, int64_t offset, int64_t count) {
      const MomentumSlot& slot = args.slots[index];
      dispatch_momentum(slot.dtypes, [&](auto param, auto grad, auto velocity) {
        update<decltype(param), decltype(grad), decltype(velocity)>(args.rule, slot.tensor, offset,
                                                                    count);
      });
    });
  });
}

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
