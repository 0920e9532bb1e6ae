#include "norm/row_threads.cuh"
#include "residual_bias/sum.cuh"

namespace fusezoo::cuda {
namespace {

// A block of 1024 leaves each thread 64 registers, too few for a sum of ragged spans.
template <class Source, bool kRagged>
constexpr int kMostRowThreads = kRagged && Source::kBatch < Source::kHeld ? 768 : 1024;

// The norm's input as it is. A thread holds kHeld spans of a source, which loads kBatch of them
// at a time and then produces their values.
template <class S, int N>
struct PlainRows {
  using Stored = S;
  using Loaded = Packed<S, N>;
  static constexpr int kHeld = 64 / sizeof(S) / N, kBatch = kHeld;

  template <int K, class Spans, class Index>
  __device__ void prefetch(const Spans& spans, Index first) const {
    spans.template prefetch<S, K>(input, first);
  }
  template <class At>
  __device__ Loaded load(At span) const {
    return span.template read<S>(input);
  }
  template <class At>
  __device__ Loaded produce(At, Span<N>, Loaded in) const {
    return in;
  }

  ConstRows input;
};

// The norm's input as a residual sum, which is stored on the way.
template <class T, class S, int N>
struct SummedRows {
  using Stored = S;
  using C = ComputeType<S>;
  static constexpr int kHeld = 64 / sizeof(C) / N, kBatch = 1;
  struct Loaded {
    Packed<T, N> x;
    Packed<S, N> r;
    uint32_t bits;
  };

  template <int K, class Spans, class Index>
  __device__ void prefetch(const Spans& spans, Index first) const {
    spans.template prefetch<T, K>(branch, first);
    spans.template prefetch<S, K>(residual, first);
    spans.template prefetch<K>(keep, first);
  }
  template <class At>
  __device__ Loaded load(At span) const {
    return {span.template read<T>(branch), span.template read<S>(residual), keep_bits(keep, span)};
  }
  template <class At>
  __device__ Packed<S, N> produce(At span, Span<N> columns, const Loaded& in) const {
    const Pack<C, N> x = in.x.values(), r = in.r.values();
    Pack<C, N> shift = bias.read(columns);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (span.present() && !span.has(i)) shift[i] = 0;
    }
    const auto total =
        Packed<S, N>::rounded(keep.words ? sum_span<true>(x, shift, in.bits, scale, alpha, r)
                                         : sum_span<false>(x, shift, in.bits, scale, alpha, r));
    span.write(sum, total);
    return total;
  }

  ConstRows branch, residual;
  Parameter<S> bias;
  KeepMask keep;
  C scale, alpha;
  void* sum;
};

template <class S, class Y>
__device__ __forceinline__ void normalize_slowly(const NormForward& args, int64_t row,
                                                 Weight<S> weight, Parameter<S> norm_bias) {
  const Norm& norm = args.norm;
  if (norm.width == 0) return;
  const auto x = [&](int64_t i) -> double {
    return element_at(norm, row, i).read<S>(args.input).values()[0];
  };
  const SlowRow slow(WarpTeam(), norm, x);
  for (int64_t i = threadIdx.x; i < norm.width; i += blockDim.x) {
    const Span<1> column(i, true);
    const double y = slow.normalized(x(i)) * weight.read(column)[0] + norm_bias.read(column)[0];
    static_cast<Y*>(args.output.data)[row * norm.width + i] = convert<Y>(y);
  }
}

// A row is read once, into registers, unless it is kWide: then it is read again for each pass.
template <class Source, class Y, bool kRagged, bool kWide, class S = typename Source::Stored>
__global__ void __launch_bounds__((kMostRowThreads<Source, kRagged>), 1)
    normalize_rows(Source source, NormForward args, Weight<S> weight, Parameter<S> norm_bias) {
  using C = ComputeType<S>;
  // A thread adds up any number of a wide row's spans.
  using Total = std::conditional_t<kWide, double, C>;
  using Index = std::conditional_t<kWide, int64_t, int>;
  constexpr int N = kSpanLength<Y>, K = kWide ? 1 : Source::kHeld;
  const Norm& norm = args.norm;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const RowSpans<N, kRagged, Index> spans(norm, row);

  Packed<S, N> held[K];
  // Calls body(span, x) for each of this thread's spans, taking them from `fetch(first_span)`.
  const auto visit = [&](auto fetch, auto body) {
    for (Index first = 0; kWide ? spans.column(first) < spans.width : first == 0; first += K) {
      fetch(first);
#pragma unroll
      for (int k = 0; k < K; ++k) body(first + k, held[k].opaque().values());
    }
  };
  const auto produce = [&](Index first) {
    constexpr int kBatch = lesser(Source::kBatch, K);
#pragma unroll
    for (int batch = 0; batch < K; batch += kBatch) {
      typename Source::Loaded loaded[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) loaded[k] = source.load(spans.elements(first + batch + k));
      if (kWide) source.template prefetch<K>(spans, first + 4);
      if constexpr (kBatch < K) {
        if (batch == 0) source.template prefetch<K - kBatch>(spans, kBatch);
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const Index index = first + batch + k;
        held[batch + k] = source.produce(spans.elements(index), spans.columns(index), loaded[k]);
      }
    }
  };
  const auto reread = [&](Index first) {
    if constexpr (kWide) {
#pragma unroll
      for (int k = 0; k < K; ++k) held[k] = spans.elements(first + k).template read<S>(args.input);
    }
  };

  // The mean, or for RMSNorm at once the mean square.
  Total first_sum = 0;
  visit(produce, [&](Index, Pack<C, N> x) {
    C terms = 0;
    if (norm.rms) {
#pragma unroll
      for (int i = 0; i < N; ++i) terms = mul_add(x[i], x[i], terms);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) terms += x[i];
    }
    first_sum += terms;
  });
  const Total count = norm.width;
  C mean = 0, drift = 0, mean_square = row_sum(first_sum, 0) / count;
  if (!norm.rms) {
    mean = mean_square;
    Sums<Total, 2> sums = {};
    visit(reread, [&](Index index, Pack<C, N> x) {
      const auto span = spans.elements(index);
      if (!span.present()) return;
      C terms = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const C centred = span.has(i) ? x[i] - mean : 0;
        terms += centred;
        squares = mul_add(centred, centred, squares);
      }
      sums[0] += terms;
      sums[1] += squares;
    });
    sums = row_sum(sums, 1);
    drift = sums[0] / count;
    mean_square = sums[1] / count;
  }
  __syncwarp();  // The slow path reads what other lanes have stored.
  if (row >= norm.rows) return;
  const C reciprocal = reciprocal_deviation<C>(drift, mean_square, norm.eps);
  if (threadIdx.x == 0) {
    static_cast<C*>(args.statistics)[row] = reciprocal;
    if (!norm.rms) static_cast<C*>(args.statistics)[norm.rows + row] = mean;
  }
  if (reciprocal < 0) return normalize_slowly<S, Y>(args, row, weight, norm_bias);

  const C shift = -drift * reciprocal;
  visit(reread, [&](Index index, Pack<C, N> x) {
    const Span<N> columns = spans.columns(index);
    if (!columns.present()) return;
    const Pack<C, N> w = weight.read(columns), b = norm_bias.read(columns);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = mul_add(mul_add(x[i] - mean, reciprocal, shift), w[i], b[i]);
    spans.elements(index).template write<Y>(args.output.data, x);
  });
}

template <class Y, class Source>
void normalize(Context& context, const NormForward& args, const Source& source) {
  using S = typename Source::Stored;
  constexpr int N = kSpanLength<Y>, K = Source::kHeld;
  const Norm& norm = args.norm;
  const auto weight = Weight<S>::template of<N>(context, norm, args.input.dtype);
  const auto norm_bias =
      as_parameter<S, N>(context, args.norm_bias, args.input.dtype, norm.rows, norm.width);
  const int64_t spans = spans_of_row<N>(norm.width);
  const bool ragged = norm.width % N || spans > kMostRowThreads<Source, false> * K;
  const int threads = ragged ? kMostRowThreads<Source, true> : kMostRowThreads<Source, false>;
  const Extent block = row_block(spans, K, threads);
  const auto kernel = spans > threads * K ? normalize_rows<Source, Y, true, true>
                      : ragged            ? normalize_rows<Source, Y, true, false>
                                          : normalize_rows<Source, Y, false, false>;
  launch(context, kernel, ceil_div(norm.rows, block.y), block, 0, source, args, weight, norm_bias);
}

}  // namespace

void norm_forward(Context& context, const NormForward& args) {
  const DType dtype = args.input.dtype;
  dispatch_norm<false>(dtype, dtype, args.output.dtype, [&](auto, auto stream, auto output) {
    using Y = decltype(output);
    normalize<Y>(context, args, PlainRows<decltype(stream), kSpanLength<Y>>{args.input});
  });
}

void residual_norm_forward(Context& context, const ResidualNormForward& args) {
  const Norm& norm = args.of_sum.norm;
  const auto run = [&](auto branch, auto stream, auto output) {
    using S = decltype(stream);
    using Y = decltype(output);
    using C = ComputeType<S>;
    constexpr int N = kSpanLength<Y>;
    const auto bias = as_parameter<S, N>(context, args.bias, args.sum.dtype, norm.rows, norm.width);
    normalize<Y>(
        context, args.of_sum,
        SummedRows<decltype(branch), S, N>{args.branch, args.residual, bias, args.keep,
                                           C(args.keep.scale), C(args.alpha), args.sum.data});
  };
  dispatch_norm<true>(args.branch.dtype, args.sum.dtype, args.of_sum.output.dtype, run);
}

}  // namespace fusezoo::cuda
