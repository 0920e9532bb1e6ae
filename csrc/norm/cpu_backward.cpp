#include "cpu/rows.h"
#include "norm/statistics.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

enum Sum { kWeight, kNormBias, kBias };

template <class T, bool kRms>
class RowDifferentiator {
 public:
  using C = ComputeType<T>;

  RowDifferentiator(Context& context, const NormBackward& args)
      : args_(args),
        weight_(
            as_compute<C>(context, args.norm.weight, args.norm.width, 1, args.norm.weight_offset)),
        share_(1.0 / args.norm.width) {}

  // Adds the row to `sums`, and hands its input gradient to deliver(index, lanes, gradient).
  template <class Deliver>
  FUSEZOO_INLINE void operator()(int64_t row, ColumnSums<C> sums, const Deliver& deliver) const {
    const int64_t width = args_.norm.width;
    const T* x = static_cast<const T*>(args_.input.data) + row * width;
    const T* dy = static_cast<const T*>(args_.grad_output.data) + row * width;
    const C *statistics = static_cast<const C*>(args_.statistics), *weight = weight_;
    const C reciprocal = statistics[row], mean = kRms ? 0 : statistics[args_.norm.rows + row];

    // With g = dy * weight and u the normalized row, still off by the mean's rounding.
    enum { kGU, kGG, kG, kU };
    double totals[4];
    sum_row<C>(width, totals, [&](int64_t i, auto lanes, Vec<C>* terms) FUSEZOO_LAMBDA {
      const Vec<C> u = only(lanes, (load<C>(x + i, lanes) - mean) * reciprocal);
      const Vec<C> g = load<C>(dy + i, lanes) * load<C>(weight + i, lanes);
      terms[kGU] = mul_add(g, u, terms[kGU]);
      terms[kGG] = mul_add(g, g, terms[kGG]);
      if (!kRms) terms[kG] += g;
      if (!kRms) terms[kU] += u;
    });
    // While the squares are finite, nothing below can overflow on the way to a finite result.
    if (reciprocal < 0 || totals[kGG] * 0 != 0) return slowly(x, dy, sums, deliver);

    const C drift = kRms ? 0 : totals[kU] * share_, mean_g = kRms ? 0 : totals[kG] * share_;
    const Vec<C> scale = splat(reciprocal), shift = splat(-drift), less_mean = splat(-mean_g);
    const Vec<C> less_projection = splat<C>(drift * mean_g - totals[kGU] * share_);
    for_each_vector<C>(width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      const Vec<C> value = load<C>(x + i, lanes), grad = load<C>(dy + i, lanes);
      const Vec<C> unit = kRms ? value * scale : mul_add(value - mean, scale, shift);
      // The product is rounded as it was in the mean, so that a uniform gradient cancels exactly.
      const Vec<C> centred = grad * load<C>(weight + i, lanes) + less_mean;
      sums.add(kWeight, i, grad * unit, lanes);
      if (!kRms || args_.grad_norm_bias.data) sums.add(kNormBias, i, grad, lanes);
      deliver(i, lanes, mul_add(unit, less_projection, centred) * scale);
    });
  }

 private:
  template <class Deliver>
  __attribute__((noinline, cold)) void slowly(const T* x, const T* dy, ColumnSums<C> sums,
                                              Deliver deliver) const {
    const auto g = [&](int64_t i) { return read_one(dy + i) * weight_[i]; };
    const SlowGradient slow(OneThread{}, args_.norm, [&](int64_t i) { return read_one(x + i); }, g);
    for (int64_t i = 0; i < args_.norm.width; ++i) {
      const double value = read_one(x + i), grad = read_one(dy + i);
      sums.add_one(kWeight, i, grad * slow.normalized(value));
      sums.add_one(kNormBias, i, grad);
      deliver(i, FirstLanes{1}, splat<C>(slow.gradient(value, g(i))));
    }
  }

  const NormBackward args_;
  const C* weight_;
  const double share_;
};

template <class T, bool kRms>
void backward(Context& context, const NormBackward& args) {
  const RowDifferentiator<T, kRms> differentiate(context, args);
  const auto visit = [&](int64_t row, auto sums) FUSEZOO_LAMBDA {
    T* dx = static_cast<T*>(args.grad_input.data) + row * args.norm.width;
    differentiate(row, sums, [=](int64_t i, auto lanes, auto gradient) FUSEZOO_LAMBDA {
      store(dx + i, gradient, lanes);
    });
  };
  sum_columns<ComputeType<T>>(context, args.norm.rows, args.norm.width,
                              {args.grad_weight, args.grad_norm_bias}, visit);
}

template <class T, class S, bool kRms>
void residual_backward(Context& context, const ResidualNormBackward& args) {
  using C = ComputeType<S>;
  const NormBackward& of_sum = args.of_sum;
  const RowDifferentiator<S, kRms> differentiate(context, of_sum);
  const auto visit = [&](int64_t row, ColumnSums<C> sums) FUSEZOO_LAMBDA {
    const int64_t offset = row * of_sum.norm.width;
    const S* grad_sum = static_cast<const S*>(args.grad_sum.data);
    S* grad_residual = static_cast<S*>(of_sum.grad_input.data);
    T* grad_branch = static_cast<T*>(args.grad_branch.data);
    const KeepMask keep = args.keep;
    const C alpha = args.alpha, scale = keep.scale;
    differentiate(row, sums, [=](int64_t i, auto lanes, Vec<C> gradient) FUSEZOO_LAMBDA {
      if (grad_sum) gradient += load<C>(grad_sum + offset + i, lanes);
      store(grad_residual + offset + i, gradient * alpha, lanes);
      if (keep.words) gradient *= where_bits(keep.bits_at(offset + i), splat(scale));
      if (grad_branch) store(grad_branch + offset + i, gradient, lanes);
      sums.add(kBias, i, gradient, lanes);
    });
  };
  sum_columns<C>(context, of_sum.norm.rows, of_sum.norm.width,
                 {of_sum.grad_weight, of_sum.grad_norm_bias, args.grad_bias}, visit);
}

}  // namespace

void norm_backward(Context& context, const NormBackward& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    args.norm.rms ? backward<T, true>(context, args) : backward<T, false>(context, args);
  });
}

void residual_norm_backward(Context& context, const ResidualNormBackward& args) {
  dispatch_residual(args.grad_branch.dtype, args.of_sum.input.dtype, [&](auto branch, auto stream) {
    using T = decltype(branch);
    using S = decltype(stream);
    args.of_sum.norm.rms ? residual_backward<T, S, true>(context, args)
                         : residual_backward<T, S, false>(context, args);
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
