#include "cpu/rows.h"
#include "norm/statistics.h"
#include "residual_bias/sum.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// The norm's input as it is.
template <class T>
struct PlainRows {
  static constexpr bool kComputed = false;

  template <class Lanes>
  FUSEZOO_INLINE void produce(int64_t offset, int64_t, Lanes) const {
    prefetch_ahead(input + offset);
  }
  FUSEZOO_INLINE void prefetch_at(int64_t offset) const { prefetch(input + offset); }

  const T* input;
};

// The norm's input as a residual sum, which `produce` stores.
template <class T, class S, bool kDropout>
struct SummedRows {
  using C = ComputeType<S>;
  static constexpr bool kComputed = true;

  template <class Lanes>
  FUSEZOO_INLINE void produce(int64_t offset, int64_t column, Lanes lanes) const {
    prefetch_ahead(branch + offset);
    prefetch_ahead(residual + offset);
    prefetch_ahead(sum + offset);
    const Vec<C> factor = kDropout ? where_bits(keep.bits_at(offset), scale) : scale;
    store(sum + offset,
          residual_sum<kDropout>(load<C>(branch + offset, lanes), load<C>(bias + column, lanes),
                                 factor, alpha, load<C>(residual + offset, lanes)),
          lanes);
  }
  FUSEZOO_INLINE void prefetch_at(int64_t offset) const {
    prefetch(branch + offset);
    prefetch(residual + offset);
  }

  Vec<C> scale, alpha;
  const T* branch;
  const S* residual;
  const C* bias;
  S* sum;
  KeepMask keep;
};

template <class T, class C>
__attribute__((noinline, cold)) void normalize_slowly(const Norm& norm, const T* x, const C* weight,
                                                      const C* bias, T* y) {
  if (norm.width == 0) return;
  const SlowRow row(OneThread{}, norm, [&](int64_t i) { return read_one(x + i); });
  for (int64_t i = 0; i < norm.width; ++i) {
    write_one(y + i, row.normalized(read_one(x + i)) * weight[i] + bias[i]);
  }
}

// The last pass prefetches the next rows, so that reads and writes of memory overlap.
template <class T, bool kRms, class Source, class C = ComputeType<T>>
void normalize_rows(const Source source, const NormForward& args, const C* weight, const C* bias,
                    int64_t begin, int64_t end) {
  const int64_t width = args.norm.width, group = group_rows(width), ahead = group * width;
  const T* x = static_cast<const T*>(args.input.data);
  T* y = static_cast<T*>(args.output.data);
  C *reciprocals = static_cast<C*>(args.statistics), *means = reciprocals + args.norm.rows;
  const double share = 1.0 / width;
  const C eps = args.norm.eps;

  for (int64_t first = begin; first < end; first += group) {
    const int64_t stop = lesser(first + group, end);
    for (int64_t row = first; row < stop && (Source::kComputed || !kRms); ++row) {
      const int64_t start = row * width;
      double sum[1];
      sum_row<C>(width, sum, [&](int64_t i, auto lanes, Vec<C>* terms) FUSEZOO_LAMBDA {
        source.produce(start + i, i, lanes);
        if (!kRms) terms[0] += load<C>(x + start + i, lanes);
      });
      if (!kRms) means[row] = sum[0] * share;
    }

    // The mean was rounded; the drift is what that left over.
    C drifts[kMostGroupRows];
    for (int64_t row = first; row < stop; ++row) {
      const int64_t start = row * width;
      const C mean = kRms ? 0 : means[row];
      double sums[2];
      sum_row<C>(width, sums, [&](int64_t i, auto lanes, Vec<C>* terms) FUSEZOO_LAMBDA {
        if (kRms) prefetch_ahead(x + start + i);
        const Vec<C> centred = only(lanes, load<C>(x + start + i, lanes) - mean);
        terms[0] = mul_add(centred, centred, terms[0]);
        if (!kRms) terms[1] += centred;
      });
      drifts[row - first] = kRms ? 0 : sums[1] * share;
      reciprocals[row] = reciprocal_deviation<C>(drifts[row - first], sums[0] * share, eps);
    }

    for (int64_t row = first; row < stop; ++row) {
      const int64_t start = row * width;
      const C mean = kRms ? 0 : means[row], reciprocal = reciprocals[row];
      if (reciprocal < 0) {
        normalize_slowly(args.norm, x + start, weight, bias, y + start);
        continue;
      }
      const Vec<C> scale = splat(reciprocal), shift = splat(-drifts[row - first] * reciprocal);
      for_each_vector<C>(width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
        source.prefetch_at(start + ahead + i);
        prefetch_ahead(y + start + i);
        const Vec<C> value = load<C>(x + start + i, lanes);
        const Vec<C> unit = kRms ? value * scale : mul_add(value - mean, scale, shift);
        store(y + start + i, mul_add(unit, load<C>(weight + i, lanes), load<C>(bias + i, lanes)),
              lanes);
      });
    }
  }
}

template <class T, class Source>
void normalize(Context& context, const NormForward& args, const Source& source) {
  using C = ComputeType<T>;
  const Norm& norm = args.norm;
  const C* weight = as_compute<C>(context, norm.weight, norm.width, 1, norm.weight_offset);
  const C* bias = as_compute<C>(context, args.norm_bias, norm.width);
  parallel_for(norm.rows, row_grain(norm.width), [&](int64_t begin, int64_t end) {
    norm.rms ? normalize_rows<T, true>(source, args, weight, bias, begin, end)
             : normalize_rows<T, false>(source, args, weight, bias, begin, end);
  });
}

}  // namespace

void norm_forward(Context& context, const NormForward& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    normalize<T>(context, args, PlainRows<T>{static_cast<const T*>(args.input.data)});
  });
}

void residual_norm_forward(Context& context, const ResidualNormForward& args) {
  dispatch_residual(args.branch.dtype, args.sum.dtype, [&](auto branch, auto stream) {
    using T = decltype(branch);
    using S = decltype(stream);
    using C = ComputeType<S>;
    dispatch_bool(args.keep.words, [&](auto drops) {
      const SummedRows<T, S, drops> source{
          splat<C>(args.keep.scale),
          splat<C>(args.alpha),
          static_cast<const T*>(args.branch.data),
          static_cast<const S*>(args.residual.data),
          as_compute<C>(context, args.bias, args.of_sum.norm.width),
          static_cast<S*>(args.sum.data),
          args.keep};
      normalize<S>(context, args.of_sum, source);
    });
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
