// LU with partial pivoting, one matrix in each SIMD lane, so that no order wastes a lane.
#include "cpu/parallel.h"
#include "det/lanes.h"
#include "det/loops.h"
#include "det/scaled.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// Independent sums in flight, enough to hide the latency of a multiply-add.
constexpr int kBlock = 8;
// Past this, a group of matrices no longer fits the cache.
constexpr int kMaxLaneOrder = 64;

// sums[t] -= x[m] * y[m, t] over m < depth, with the given steps along m and t.
template <int kCount, class V>
FUSEZOO_INLINE void subtract_products(V (&sums)[kCount], int depth, const V* x, int64_t x_step,
                                      const V* y, int64_t y_step, int64_t t_step) {
  for (int m = 0; m < depth; ++m, x += x_step, y += y_step) {
    const V factor = -*x;
#pragma GCC unroll 8
    for (int t = 0; t < kCount; ++t) sums[t] = mul_add(factor, y[t * t_step], sums[t]);
  }
}

// kOrder is n where that is known at compile time, or else 0.
template <class T, int kOrder>
class LaneLu {
 public:
  using V = Vec<T>;
  using Scale = Scaling<T, V, Mask<T>>;
  using Product = typename Scale::Product;

  explicit LaneLu(int n) : n_(n), memory_(n * (stride() + 2 + kBlock)) {}

  FUSEZOO_INLINE void factor(const Group<T>& group, const T* input) {
    const int pieces = stride() == n() ? 1 : n(), length = n() * n() / pieces;
    V largest = splat(T{1});
    for (int i = 0; i < pieces; ++i) {
      group.gather(input + i * length, length, row(i));
      for (int j = 0; j < length; ++j) {
        const V size = magnitude(row(i)[j]);
        largest = size > largest ? size : largest;
      }
    }
    for (int i = 0; i < n(); ++i) origins()[i] = splat<T>(i);
    const V floor = largest / kSafeSize<T>;
    det_ = {};
    trusted_ = ~Mask<T>{};

    // Crout's order: each entry is read and written once, with its whole sum held in a register.
    for (int k = 0; k < n(); ++k) {
      finish_line(k, k, row(0) + k, stride(), row(0), 1, stride());
      swap_in_pivot(k);
      const V pivot = row(k)[k];
      trusted_ &= (magnitude(pivot) >= floor) & (magnitude(pivot) <= kSafeSize<T>);
      det_.multiply(pivot);
      // A true division, so that equal rows cancel exactly.
      for (int i = k + 1; i < n(); ++i) row(i)[k] /= pivot;
      finish_line(k, k + 1, row(k), 1, row(0), stride(), 1);
    }
  }

  // Writes the gradients, whose row j solves A x = scale * e_j.
  FUSEZOO_INLINE void write(const Group<T>& group, const DetBackwardArgs& args) {
    const auto scale =
        Scale::gradient_scale(group.read_each(args.weight), args.log ? Product{} : det_);
    V* const reciprocals = origins() + n();
    V* const x = reciprocals + n();
    for (int i = 0; i < n(); ++i) reciprocals[i] = 1 / row(i)[i];

    for_each_block<kBlock>(0, n(), [&](int j, auto size) FUSEZOO_LAMBDA {
      V sums[size];
      for (int i = 0; i < n(); ++i) {
        for (int t = 0; t < size; ++t) sums[t] = origins()[i] == T(j + t) ? scale.early : V{};
        subtract_products(sums, i, row(i), 1, x, 1, n());
        for (int t = 0; t < size; ++t) x[t * n() + i] = sums[t];
      }
      for (int i = n() - 1; i >= 0; --i) {
        for (int t = 0; t < size; ++t) sums[t] = x[t * n() + i];
        subtract_products(sums, n() - 1 - i, row(i) + n() - 1, -1, x + n() - 1, -1, n());
        for (int t = 0; t < size; ++t) x[t * n() + i] = sums[t] * reciprocals[i];
      }
      // An infinity anywhere in a solution spreads to its first entry.
      for (int t = 0; t < size; ++t) trusted_ &= sums[t] * reciprocals[0] * 0 == 0;
      for (int at = 0; at < size * n(); ++at) x[at] = scale.late(x[at]);
      scatter(group, x, size * n(), static_cast<T*>(args.grad.data) + j * n());
    });
  }

  FUSEZOO_INLINE void write(const Group<T>& group, const DetForwardArgs& args) const {
    group.write_each(args.result, args.logabsdet.data ? det_.sign() : det_.value());
    if (args.logabsdet.data) group.write_each(args.logabsdet, det_.log_magnitude());
  }

  // Where the results just written are wrong.
  Mask<T> doubtful() const { return ~trusted_; }

 private:
  int n() const { return kOrder ? kOrder : n_; }
  // Without the padding, a column would fall into a few sets of the cache.
  int stride() const { return n() + (n() % 16 == 0); }
  V* row(int i) const { return memory_.data + i * stride(); }
  V* origins() const { return row(n()); }  // which row of the input each row was

  [[gnu::noinline]] static void scatter(const Group<T>& group, const V* x, int length, T* target) {
    group.scatter(x, length, target);
  }

  // Applies the first `depth` steps of elimination to a column or a row, from entry `begin` on.
  FUSEZOO_INLINE void finish_line(int depth, int begin, V* line, int step, const V* others,
                                  int depth_step, int other_step) {
    if (depth == 0) return;
    for_each_block<kBlock>(begin, n(), [&](int start, auto size) FUSEZOO_LAMBDA {
      V sums[size];
      for (int t = 0; t < size; ++t) sums[t] = line[(start + t) * step];
      subtract_products(sums, depth, line, step, others + start * other_step, depth_step,
                        other_step);
      for (int t = 0; t < size; ++t) line[(start + t) * step] = sums[t];
    });
  }

  FUSEZOO_INLINE void swap_in_pivot(int k) {
    V best = magnitude(row(k)[k]);
    Mask<T> chosen = Mask<T>{} + k;
    for (int i = k + 1; i < n(); ++i) {
      const V size = magnitude(row(i)[k]);
      chosen = size > best ? Mask<T>{} + i : chosen;
      best = size > best ? size : best;
    }
    det_.mantissa = chosen == k ? det_.mantissa : -det_.mantissa;

    const auto swap_with = [&](int i) FUSEZOO_LAMBDA {
      const auto exchange = [&](V& a, V& b) FUSEZOO_LAMBDA {
        const V old_a = a, old_b = b;
        a = chosen == i ? old_b : old_a;
        b = chosen == i ? old_a : old_b;
      };
      V *const upper = row(k), *const lower = row(i);
      for (int j = 0, end = n(); j < end; ++j) exchange(upper[j], lower[j]);
      exchange(origins()[k], origins()[i]);
    };
    if (n() - k <= kLanes<T> / 2) {
      for (int i = k + 1; i < n(); ++i) swap_with(i);
      return;
    }
    uint64_t rows = 0;  // Only the rows that some lane has chosen.
    for (int lane = 0; lane < kLanes<T>; ++lane) rows |= uint64_t{1} << chosen[lane];
    for (rows &= ~(uint64_t{1} << k); rows; rows &= rows - 1) swap_with(__builtin_ctzll(rows));
  }

  const int n_;
  const HeapArray<V> memory_;
  Product det_;
  Mask<T> trusted_;
};

template <class T, int kOrder, class Args>
void run(const Args& args) {
  const int64_t groups = ceil_div(args.count, kLanes<T>);
  const int64_t grain = ceil_div(kGrainElements, kLanes<T> * (args.n * args.n + 8));
  parallel_for(groups, grain, [&](int64_t begin, int64_t end) {
    LaneLu<T, kOrder> lu(args.n);
    for (int64_t number = begin; number < end; ++number) {
      const Group<T> group(number, args.count, kOrder ? kOrder : args.n);
      lu.factor(group, static_cast<const T*>(args.input.data));
      lu.write(group, args);
      if (!any(lu.doubtful())) continue;
      for (int lane = 0; lane < group.count; ++lane) {
        if (lu.doubtful()[lane]) rescue(args, group.first + lane);
      }
    }
  });
}

// At the smallest orders, loops of unknown length would cost more than the arithmetic.
template <class T, int kOrder = 2, class Args>
void dispatch_order(const Args& args) {
  if (args.n == kOrder) return run<T, kOrder>(args);
  if constexpr (kOrder < 7) return dispatch_order<T, kOrder + 1>(args);
  run<T, 0>(args);
}

template <class Args>
void dispatch(const Args& args) {
  if (args.n > kMaxLaneOrder) return by_panels(args);
  args.input.dtype == DType::kFloat32 ? dispatch_order<float>(args) : dispatch_order<double>(args);
}

}  // namespace

void det_forward(Context&, const DetForwardArgs& args) { dispatch(args); }
void det_backward(Context&, const DetBackwardArgs& args) { dispatch(args); }

}  // namespace fusezoo::FUSEZOO_TARGET
