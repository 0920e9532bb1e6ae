#include "cpu/rows.h"
#include "norm/statistics.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

enum Sum { kWeight, kNormBias, kBias };

// Where a plain norm's input gradient goes.
template <class T>
struct PlainSink {
  template <class C, class Lanes>
  FUSEZOO_INLINE void deliver(int64_t offset, int64_t, Lanes lanes, Vec<C> gradient,
                              ColumnSums<C>) const {
    prefetch_ahead(grad_input + offset);
    store(grad_input + offset, gradient, lanes);
  }

  T* grad_input;
};

// Takes the gradient of a residual sum on to its terms.
template <class T, class S, class C = ComputeType<S>>
struct SumSink {
  template <class Lanes>
  FUSEZOO_INLINE void deliver(int64_t offset, int64_t column, Lanes lanes, Vec<C> gradient,
                              ColumnSums<C> sums) const {
    if (grad_sum) {
      prefetch_ahead(grad_sum + offset);
      gradient += load<C>(grad_sum + offset, lanes);
    }
    prefetch_ahead(grad_residual + offset);
    store(grad_residual + offset, gradient * alpha, lanes);
    if (keep.words) gradient *= where_bits(keep.bits_at(offset), scale);
    if (grad_branch) {
      prefetch_ahead(grad_branch + offset);
      store(grad_branch + offset, gradient, lanes);
    }
    sums.add(kBias, column, gradient, lanes);
  }

  Vec<C> scale, alpha;
  const S* grad_sum;
  S* grad_residual;
  T* grad_branch;
  KeepMask keep;
};

template <class T, class Sink, class C>
__attribute__((noinline, cold)) void differentiate_slowly(Sink sink, const NormBackward& args,
                                                          const C* weight, int64_t start,
                                                          ColumnSums<C> sums) {
  const auto x = [&](int64_t i) {
    return read_one(static_cast<const T*>(args.input.data) + start + i);
  };
  const auto dy = [&](int64_t i) {
    return read_one(static_cast<const T*>(args.grad_output.data) + start + i);
  };
  const auto g = [&](int64_t i) { return dy(i) * weight[i]; };
  const SlowGradient slow(OneThread{}, args.norm, x, g);
  for (int64_t i = 0; i < args.norm.width; ++i) {
    sums.add_one(kWeight, i, dy(i) * slow.normalized(x(i)));
    sums.add_one(kNormBias, i, dy(i));
    sink.deliver(start + i, i, FirstLanes{1}, splat<C>(slow.gradient(x(i), g(i))), sums);
  }
}

// Each of the two passes prefetches one input of the next rows, which keeps memory evenly busy.
template <class T, bool kRms, class Sink, class C>
void differentiate_rows(const Sink sink, const NormBackward& args, const C* weight, int64_t begin,
                        int64_t end, ColumnSums<C> sums) {
  const int64_t width = args.norm.width, group = group_rows(width), ahead = group * width;
  const T* x = static_cast<const T*>(args.input.data);
  const T* dy = static_cast<const T*>(args.grad_output.data);
  const C *reciprocals = static_cast<const C*>(args.statistics),
          *means = reciprocals + args.norm.rows;
  const double share = 1.0 / width;
  const bool has_bias = args.grad_norm_bias.data;
  // With g = dy * weight and u the normalized row, still off by the mean's rounding.
  enum { kGU, kGG, kG, kU };

  for (int64_t first = begin; first < end; first += group) {
    const int64_t stop = lesser(first + group, end);
    double row_sums[kMostGroupRows][4];
    for (int64_t row = first; row < stop; ++row) {
      const int64_t start = row * width;
      const C mean = kRms ? 0 : means[row], reciprocal = reciprocals[row];
      sum_row<C>(
          width, row_sums[row - first], [&](int64_t i, auto lanes, Vec<C>* terms) FUSEZOO_LAMBDA {
            prefetch_ahead(x + start + i);
            prefetch_ahead(dy + start + i);
            prefetch(x + start + ahead + i);
            const Vec<C> u = only(lanes, (load<C>(x + start + i, lanes) - mean) * reciprocal);
            const Vec<C> g = load<C>(dy + start + i, lanes) * load<C>(weight + i, lanes);
            terms[kGU] = mul_add(g, u, terms[kGU]);
            terms[kGG] = mul_add(g, g, terms[kGG]);
            if (!kRms) terms[kG] += g;
            if (!kRms) terms[kU] += u;
          });
    }

    for (int64_t row = first; row < stop; ++row) {
      const int64_t start = row * width;
      const C mean = kRms ? 0 : means[row], reciprocal = reciprocals[row];
      const double* total = row_sums[row - first];
      // While the squares are finite, nothing below can overflow on the way to a finite result.
      if (reciprocal < 0 || total[kGG] * 0 != 0) {
        differentiate_slowly<T>(sink, args, weight, start, sums);
        continue;
      }
      const C drift = kRms ? 0 : total[kU] * share, mean_g = kRms ? 0 : total[kG] * share;
      const Vec<C> scale = splat(reciprocal), shift = splat(-drift);
      const Vec<C> less_projection = splat<C>(drift * mean_g - total[kGU] * share);
      for_each_vector<C>(width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
        prefetch(dy + start + ahead + i);
        const Vec<C> value = load<C>(x + start + i, lanes), grad = load<C>(dy + start + i, lanes);
        const Vec<C> unit = kRms ? value * scale : mul_add(value - mean, scale, shift);
        // The product is rounded as it was in the mean, so that a uniform gradient cancels exactly.
        const Vec<C> centred = grad * load<C>(weight + i, lanes) - mean_g;
        sums.add(kWeight, i, grad * unit, lanes);
        if (has_bias) sums.add(kNormBias, i, grad, lanes);
        sink.deliver(start + i, i, lanes, mul_add(unit, less_projection, centred) * scale, sums);
      });
    }
  }
}

template <class T, class Sink, int kSums>
void differentiate(Context& context, const NormBackward& args, const Sink& sink,
                   const Array (&outputs)[kSums]) {
  using C = ComputeType<T>;
  const Norm& norm = args.norm;
  const C* weight = as_compute<C>(context, norm.weight, norm.width, 1, norm.weight_offset);
  const auto visit = [&](int64_t begin, int64_t end, ColumnSums<C> sums) {
    norm.rms ? differentiate_rows<T, true>(sink, args, weight, begin, end, sums)
             : differentiate_rows<T, false>(sink, args, weight, begin, end, sums);
  };
  sum_columns<C>(context, norm.rows, norm.width, outputs, visit);
}

}  // namespace

void norm_backward(Context& context, const NormBackward& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    differentiate<T>(context, args, PlainSink<T>{static_cast<T*>(args.grad_input.data)},
                     {args.grad_weight, args.grad_norm_bias});
  });
}

void residual_norm_backward(Context& context, const ResidualNormBackward& args) {
  const NormBackward& of_sum = args.of_sum;
  dispatch_residual(args.grad_branch.dtype, of_sum.input.dtype, [&](auto branch, auto stream) {
    using T = decltype(branch);
    using S = decltype(stream);
    using C = ComputeType<S>;
    const SumSink<T, S> sink{splat<C>(args.keep.scale),
                             splat<C>(args.alpha),
                             static_cast<const S*>(args.grad_sum.data),
                             static_cast<S*>(of_sum.grad_input.data),
                             static_cast<T*>(args.grad_branch.data),
                             args.keep};
    differentiate<S>(context, of_sum, sink,
                     {of_sum.grad_weight, of_sum.grad_norm_bias, args.grad_bias});
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
