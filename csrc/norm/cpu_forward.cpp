#include "cpu/rows.h"
#include "norm/statistics.h"
#include "residual_bias/sum.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class T, bool kRms>
class RowNormalizer {
 public:
  using C = ComputeType<T>;

  RowNormalizer(Context& context, const NormForward& args)
      : args_(args),
        weight_(
            as_compute<C>(context, args.norm.weight, args.norm.width, 1, args.norm.weight_offset)),
        bias_(as_compute<C>(context, args.norm_bias, args.norm.width)),
        share_(1.0 / args.norm.width) {}

  FUSEZOO_INLINE void operator()(int64_t row) const {
    const int64_t width = args_.norm.width;
    const T* x = static_cast<const T*>(args_.input.data) + row * width;
    T* y = static_cast<T*>(args_.output.data) + row * width;
    C* statistics = static_cast<C*>(args_.statistics);

    C mean = 0;
    if constexpr (!kRms) {
      double sum[1];
      sum_row<C>(width, sum, [&](int64_t i, auto lanes, Vec<C>* terms) FUSEZOO_LAMBDA {
        terms[0] += load<C>(x + i, lanes);
      });
      statistics[args_.norm.rows + row] = mean = sum[0] * share_;
    }
    // The mean was rounded; `drift` is what that left over.
    double sums[2];
    sum_row<C>(width, sums, [&](int64_t i, auto lanes, Vec<C>* terms) FUSEZOO_LAMBDA {
      const Vec<C> centred = only(lanes, load<C>(x + i, lanes) - mean);
      terms[0] = mul_add(centred, centred, terms[0]);
      if (!kRms) terms[1] += centred;
    });
    const C drift = kRms ? 0 : sums[1] * share_;
    const C reciprocal = reciprocal_deviation<C>(drift, sums[0] * share_, args_.norm.eps);
    statistics[row] = reciprocal;
    if (reciprocal < 0) return slowly(x, y);

    const C *weight = weight_, *bias = bias_;
    const Vec<C> scale = splat(reciprocal), shift = splat(-drift * reciprocal);
    for_each_vector<C>(width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      const Vec<C> value = load<C>(x + i, lanes);
      const Vec<C> unit = kRms ? value * scale : mul_add(value - mean, scale, shift);
      store(y + i, mul_add(unit, load<C>(weight + i, lanes), load<C>(bias + i, lanes)), lanes);
    });
  }

 private:
  __attribute__((noinline, cold)) void slowly(const T* x, T* y) const {
    if (args_.norm.width == 0) return;
    const SlowRow row(OneThread{}, args_.norm, [&](int64_t i) { return read_one(x + i); });
    for (int64_t i = 0; i < args_.norm.width; ++i) {
      write_one(y + i, row.normalized(read_one(x + i)) * weight_[i] + bias_[i]);
    }
  }

  const NormForward args_;
  const C *weight_, *bias_;
  const double share_;
};

template <class T, class S, bool kDropout>
FUSEZOO_INLINE void add_row(const ResidualNormForward& args, const ComputeType<S>* bias,
                            int64_t row) {
  using C = ComputeType<S>;
  const int64_t width = args.of_sum.norm.width, offset = row * width;
  const T* branch = static_cast<const T*>(args.branch.data) + offset;
  const S* residual = static_cast<const S*>(args.residual.data) + offset;
  S* sum = static_cast<S*>(args.sum.data) + offset;
  const KeepMask keep = args.keep;
  const Vec<C> alpha = splat<C>(args.alpha), scale = splat<C>(keep.scale);
  for_each_vector<C>(width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
    const Vec<C> factor = kDropout ? where_bits(keep.bits_at(offset + i), scale) : scale;
    store(sum + i,
          residual_sum<kDropout>(load<C>(branch + i, lanes), load<C>(bias + i, lanes), factor,
                                 alpha, load<C>(residual + i, lanes)),
          lanes);
  });
}

// Normalizes each row right after `prepare(row)`, while it is still in the cache.
template <class T, class Prepare>
void normalize(Context& context, const NormForward& args, const Prepare& prepare) {
  dispatch_bool(args.norm.rms, [&](auto rms) {
    const RowNormalizer<T, rms> normalizer(context, args);
    parallel_rows(args.norm.rows, args.norm.width, [&](int64_t row) FUSEZOO_LAMBDA {
      prepare(row);
      normalizer(row);
    });
  });
}

}  // namespace

void norm_forward(Context& context, const NormForward& args) {
  dispatch_float(args.input.dtype,
                 [&](auto type) { normalize<decltype(type)>(context, args, [](int64_t) {}); });
}

void residual_norm_forward(Context& context, const ResidualNormForward& args) {
  dispatch_residual(args.branch.dtype, args.sum.dtype, [&](auto branch, auto stream) {
    using T = decltype(branch);
    using S = decltype(stream);
    const auto* bias = as_compute<ComputeType<S>>(context, args.bias, args.of_sum.norm.width);
    normalize<S>(context, args.of_sum, [&](int64_t row) {
      args.keep.words ? add_row<T, S, true>(args, bias, row)
                      : add_row<T, S, false>(args, bias, row);
    });
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
