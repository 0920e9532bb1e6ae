#include "cpu/bundle.h"
#include "cpu/rows.h"
// After the vector operations, which it uses.
#include "cross_entropy/row.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// A row is read from memory once: each block gives its maximum and then its sum from the L1 cache.
constexpr int64_t kBlock = 2048;

// kPlain: with neither a cap nor label smoothing.
template <class T, bool kPlain>
struct Row {
  using C = ComputeType<T>;

  template <class V>
  FUSEZOO_INLINE Capped<V> cap(V x) const {
    if (kPlain || args.cap == 0) return {x, constant<C, V>(1)};
    return capped<C>(x, args.cap, 1 / args.cap);
  }

  Capped<C> at_target() const {
    const Capped<Vec<C>> own = cap(load<C>(logits + target, FirstLanes{1}));
    return {own.value[0], own.slope[0]};
  }

  void add_block(int64_t begin, int64_t end, C own, Others<double>& others) const {
    alignas(64) C values[kBlock + kBundleSize * kLanes<C>];
    const int64_t count = end - begin;
    const T* source = logits + begin;
    const C* weight = weights + begin;
    const Vec<C> share = splat<C>(1.0 / args.classes), nothing = splat<C>(-INFINITY);
    Vec<C> spread{}, total_weight{};
    for_each_vector<C>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      store(values + i, cap(load<C>(source + i, lanes)).value);
    });
    const bool has_target = begin <= target && target < end;
    if (!kPlain && args.smoothing != 0) {
      for_each_vector<C>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
        const Vec<C> shares = load<C>(weight + i, lanes) * share;
        spread = mul_add(shares, only(lanes, own - load<C>(values + i)), spread);
        total_weight += shares;
      });
      others.spread += sum_lanes(spread);
      others.weight += sum_lanes(total_weight) - (has_target ? weights[target] * share[0] : 0);
    }
    if (has_target) values[target - begin] = -INFINITY;
    for (int k = 0; k < kBundleSize; ++k) store(values + count + k * kLanes<C>, nothing);

    constexpr int64_t kStep = kBundleSize * kLanes<C>;
    const auto bundle_at = [&](int64_t i) FUSEZOO_LAMBDA {
      return bundle_of<C>([&](int k)
                              FUSEZOO_LAMBDA { return load<C>(values + i + k * kLanes<C>); });
    };
    Bundle<C> tops = constant<C, Bundle<C>>(others.top);
    for (int64_t i = 0; i < count; i += kStep) {
      const Bundle<C> x = bundle_at(i);
      tops = if_less(tops, x, x, tops);
    }
    Vec<C> widest = tops.parts[0];
    for (const Vec<C>& part : tops.parts) widest = if_less(widest, part, part, widest);
    C top = widest[0];
    for (int lane = 1; lane < kLanes<C>; ++lane) top = top < widest[lane] ? widest[lane] : top;

    const auto shift = constant<C, Bundle<C>>(top);
    const auto cutoff = constant<C, Bundle<C>>(kLeastExponent<C>);
    Bundle<C> sums{};
    for (int64_t i = 0; i < count; i += kStep) {
      for (size_t byte = 0; byte < kStep * sizeof(T); byte += 64) {
        prefetch(reinterpret_cast<const char*>(source + count + i) + byte);
      }
      sums = sums + exp_above<C>(bundle_at(i) - shift, cutoff);
    }
    Vec<C> sum{};
    for (const Vec<C>& part : sums.parts) sum += part;
    if (top != others.top && others.sum != 0) others.sum *= exp(others.top - top);
    others.sum += sum_lanes(sum);
    others.top = top;
  }

  Outcome<double> summarize() const {
    const C own = at_target().value;
    Others<double> others{kLowest<C>, 0, 0, 0};
    for (int64_t i = 0; i < args.classes; i += kBlock) {
      add_block(i, lesser(i + kBlock, args.classes), own, others);
    }
    return conclude<double>(others, own, weights ? weights[target] : 1, args.smoothing,
                            args.classes);
  }

  template <class Out>
  void differentiate(Statistics<C> statistics, C upstream, Out* grad) const {
    const C own = upstream * statistics.own * at_target().slope;
    const C factor = upstream * statistics.factor, floor = args.floor;
    const C reach = log(args.floor) - log(__builtin_fabs(factor));
    const C cutoff = reach > kLeastExponent<C> ? (reach < 1 ? reach : 1) : kLeastExponent<C>;
    const auto softmax = [&](auto x) FUSEZOO_LAMBDA {
      using V = decltype(x);
      return exp_above<C>(x - constant<C, V>(statistics.shift), constant<C, V>(cutoff)) *
             constant<C, V>(factor);
    };
    const T* source = logits;
    if constexpr (kPlain) {
      map_bundles<C>(
          args.classes,
          [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
            prefetch_ahead(source + i);
            return load<C>(source + i, lanes);
          },
          softmax,
          [&](int64_t i, auto lanes, Vec<C> terms) FUSEZOO_LAMBDA {
            prefetch_ahead(grad + i);
            store(grad + i, terms, lanes);
          });
    } else {
      const Vec<C> share = splat<C>(-upstream * args.smoothing / args.classes);
      for_each_vector<C>(args.classes, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
        prefetch_ahead(source + i);
        const Capped<Vec<C>> x = cap(load<C>(source + i, lanes));
        const Vec<C> terms =
            mul_add(share, load<C>(weights + i, lanes), softmax(x.value)) * x.slope;
        store(grad + i, if_less(magnitude(terms), splat(floor), Vec<C>{}, terms), lanes);
      });
    }
    write_one(grad + target, __builtin_fabs(own) < floor ? 0 : own);
  }

  const CrossEntropy& args;
  const T* logits;
  const C* weights;
  int64_t target;
};

template <class T, class Out, bool kPlain>
void run_rows(Context& context, const CrossEntropy& args) {
  using C = ComputeType<T>;
  const C* weights = static_cast<const C*>(args.weights);
  if (!kPlain && !weights) weights = as_compute<C>(context, {}, args.classes, 1);
  parallel_rows(args.rows, args.classes, [&](int64_t index) {
    const int64_t offset = index * args.classes;
    const Row<T, kPlain> row{args, static_cast<const T*>(args.logits.data) + offset, weights,
                             args.targets[index]};
    const bool counts = row.target != args.ignore_index;
    Statistics<C> statistics{};
    if (args.losses) {
      const auto [loss, found] = counts ? row.summarize() : Outcome<double>{};
      static_cast<C*>(args.losses)[index] = loss;
      statistics = {C(found.shift), C(found.factor), C(found.own)};
      if (args.statistics) static_cast<Statistics<C>*>(args.statistics)[index] = statistics;
    } else {
      statistics = static_cast<const Statistics<C>*>(args.known_statistics)[index];
    }
    if (!args.grad_logits.data) return;
    Out* grad = static_cast<Out*>(args.grad_logits.data) + offset;
    if (counts) {
      row.differentiate(statistics, static_cast<const C*>(args.grad_losses)[index], grad);
    } else {
      __builtin_memset(grad, 0, args.classes * sizeof(Out));
    }
  });
}

void run(Context& context, const CrossEntropy& args) {
  const DType out = args.grad_logits.data ? args.grad_logits.dtype : args.logits.dtype;
  dispatch_residual(out, args.logits.dtype, [&](auto gradient, auto logit) {
    dispatch_bool(args.cap == 0 && args.smoothing == 0, [&](auto plain) {
      run_rows<decltype(logit), decltype(gradient), decltype(plain)::value>(context, args);
    });
  });
}

}  // namespace

void cross_entropy_forward(Context& context, const CrossEntropy& args) { run(context, args); }
void cross_entropy_backward(Context& context, const CrossEntropy& args) { run(context, args); }
void cross_entropy_both(Context& context, const CrossEntropy& args) { run(context, args); }

}  // namespace fusezoo::FUSEZOO_TARGET
