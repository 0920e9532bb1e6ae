#include "dropout/factors.cuh"
#include "norm/row_threads.cuh"
#include "residual_bias/sum.h"

namespace fusezoo::cuda {
namespace {

// The norm's input as it is. A source loads all of a thread's spans, then produces their values.
template <class T, int N>
struct PlainRows {
  using Stored = T;
  using Loaded = Pack<T, N>;
  static constexpr int kPack = N;

  __device__ Loaded load(Span<N> span) const { return span.template read<T>(input); }
  __device__ Loaded produce(Span<N>, Span<N>, Loaded in) const { return in; }

  const void* input;
};

// The norm's input as a residual sum, which is stored on the way.
template <class T, class S, int N>
struct SummedRows {
  using Stored = S;
  using C = ComputeType<S>;
  static constexpr int kPack = N;
  struct Loaded {
    Pack<T, N> x;
    Pack<S, N> r;
    uint32_t bits;
  };

  __device__ Loaded load(Span<N> span) const {
    return {span.template read<T>(branch), span.template read<S>(residual), keep_bits(keep, span)};
  }
  __device__ Pack<S, N> produce(Span<N> span, Span<N> columns, const Loaded& in) const {
    const Pack<C, N> shift = bias.read(columns);
    Pack<S, N> total;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C x = convert<C>(in.x[i]), r = convert<C>(in.r[i]);
      total[i] = convert<S>(
          keep.words ? residual_sum<true>(x, shift[i], keep_factor(in.bits, i, scale), alpha, r)
                     : residual_sum<false>(x, shift[i], scale, alpha, r));
    }
    span.template write<S>(sum, total);
    return total;
  }

  const void *branch, *residual;
  Parameter<S> bias;
  KeepMask keep;
  C scale, alpha;
  void* sum;
};

// Under kHeld a row is read once, into registers. A wider one is read again for each pass.
template <class Source, bool kHeld, class S = typename Source::Stored>
__global__ void __launch_bounds__(kMostRowThreads, 1)  // Without the 1, ptxas spills to fit more.
    normalize_rows(Source source, NormForward args, Weight<S> weight, Parameter<S> norm_bias) {
  using C = ComputeType<S>;
  // A thread adds up any number of a wide row's packs.
  using Total = std::conditional_t<kHeld, C, double>;
  using Index = std::conditional_t<kHeld, int, int64_t>;
  constexpr int N = Source::kPack, K = kHeldElements<S, N> / N;
  const Norm& norm = args.norm;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const RowSpans<N, Index> spans(norm, row);

  Pack<S, N> held[K];
  // Calls body(pack, x) for each of this thread's packs, taking them from `fetch(first_pack)`.
  const auto visit = [&](auto fetch, auto body) {
    for (Index first = 0; kHeld ? first == 0 : spans.column(first) < spans.width; first += K) {
      fetch(first);
#pragma unroll
      for (int k = 0; k < K; ++k) body(first + k, convert<C>(held[k]));
    }
  };
  const auto produce = [&](Index first) {
    typename Source::Loaded loaded[K];
#pragma unroll
    for (int k = 0; k < K; ++k) loaded[k] = source.load(spans.elements(first + k));
#pragma unroll
    for (int k = 0; k < K; ++k) {
      held[k] = source.produce(spans.elements(first + k), spans.columns(first + k), loaded[k]);
    }
  };
  const auto reread = [&](Index first) {
    if constexpr (!kHeld) {
#pragma unroll
      for (int k = 0; k < K; ++k) {
        held[k] = spans.elements(first + k).template read<S>(args.input.data);
      }
    }
  };

  // The mean, or for RMSNorm at once the mean square.
  Total first_sum = 0;
  visit(produce, [&](Index, Pack<C, N> x) {
    C terms = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) terms = mul_add(x[i], norm.rms ? x[i] : C{1}, terms);
    first_sum += terms;
  });
  const Total count = norm.width;
  C mean = 0, drift = 0, mean_square = row_sum(first_sum) / count;
  if (!norm.rms) {
    mean = mean_square;
    Sums<Total, 2> sums = {};
    visit(reread, [&](Index pack, Pack<C, N> x) {
      if (!spans.columns(pack).present) return;
      C terms = 0, squares = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const C centred = x[i] - mean;
        terms += centred;
        squares = mul_add(centred, centred, squares);
      }
      sums[0] += terms;
      sums[1] += squares;
    });
    sums = row_sum(sums);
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

  if (reciprocal < 0) {
    if (norm.width == 0) return;
    const S* x = static_cast<const S*>(args.input.data) + spans.start;
    const SlowRow slow(WarpTeam(), norm, [&](int64_t i) { return convert<double>(x[i]); });
    for (int64_t i = threadIdx.x; i < norm.width; i += blockDim.x) {
      const Span<1> column{i, true};
      const double y = slow.normalized(convert<double>(x[i])) * weight.read(column)[0];
      static_cast<S*>(args.output.data)[spans.start + i] =
          convert<S>(y + norm_bias.read(column)[0]);
    }
    return;
  }
  const C shift = -drift * reciprocal;
  visit(reread, [&](Index pack, Pack<C, N> x) {
    const Pack<C, N> w = weight.read(spans.columns(pack)), b = norm_bias.read(spans.columns(pack));
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = mul_add(mul_add(x[i] - mean, reciprocal, shift), w[i], b[i]);
    spans.elements(pack).template write<S>(args.output.data, x);
  });
}

// T is the narrowest type in play. make_source(n) gives the source with spans of n elements.
template <class T, class S, class MakeSource>
void normalize(Context& context, const NormForward& args, bool aligned, MakeSource make_source) {
  const int64_t width = args.norm.width;
  const Weight<S> weight(context, args.norm, args.input.dtype);
  const auto norm_bias = as_parameter<S>(context, args.norm_bias, args.input.dtype, width);
  aligned &= all_aligned(args.input.data, args.output.data, weight.stored.data, norm_bias.data);
  dispatch_span<T>(aligned, width, [&](auto n) {
    using Source = decltype(make_source(n));
    const Extent block = row_block(width, kHeldElements<S, n>);
    const auto kernel = fits_in_registers(width, kHeldElements<S, n>)
                            ? normalize_rows<Source, true>
                            : normalize_rows<Source, false>;
    launch(context, kernel, ceil_div(args.norm.rows, block.y), block, 0, make_source(n), args,
           weight, norm_bias);
  });
}

}  // namespace

void norm_forward(Context& context, const NormForward& args) {
  dispatch_float(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    normalize<T, T>(context, args, true, [&](auto n) { return PlainRows<T, n>{args.input.data}; });
  });
}

void residual_norm_forward(Context& context, const ResidualNormForward& args) {
  dispatch_residual(args.branch.dtype, args.sum.dtype, [&](auto branch, auto stream) {
    using T = decltype(branch);
    using S = decltype(stream);
    const auto bias = as_parameter<S>(context, args.bias, args.sum.dtype, args.of_sum.norm.width);
    const ComputeType<S> scale = args.keep.scale, alpha = args.alpha;
    const bool aligned = all_aligned(args.branch.data, args.residual.data, bias.data);
    normalize<T, S>(context, args.of_sum, aligned, [&](auto n) {
      return SummedRows<T, S, n>{
          args.branch.data, args.residual.data, bias, args.keep, scale, alpha, args.sum.data};
    });
  });
}

}  // namespace fusezoo::cuda
