// One block takes one row. Each thread keeps a running maximum, so the losses read the row once.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/scalar.cuh"
#include "cuda/span.cuh"
// After the scalar operations, which it uses.
#include "cross_entropy/row.h"

namespace fusezoo::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kWidestForOneWarp = 1024;
constexpr int kStepsAhead = 4;

template <class T, class Combine>
__device__ __forceinline__ T reduce_row(T value, Combine combine) {
  if (blockDim.x == kWarpSize) return warp_reduce(value, combine);
  return block_reduce<kThreads>(value, combine);
}

// kPlain: with neither a cap nor label smoothing.
template <class T, class Out, bool kPlain>
struct Row {
  using C = ComputeType<T>;
  static constexpr int N = kSpanLength<Out>;

  __device__ Capped<C> cap(C x) const {
    if (kPlain || limit == 0) return {x, 1};
    return capped<C>(x, limit, inverse_limit);
  }

  __device__ C weight(int column) const {
    return args.weights ? static_cast<const C*>(args.weights)[column] : 1;
  }

  // Spans lie on the array's boundaries, so the first and last of a row may overhang it.
  template <class Body>
  __device__ __forceinline__ void for_each_span(const Body& body) const {
    const int classes = args.classes, step = blockDim.x * N;
    const int64_t start = row * args.classes;
    const T* logits = static_cast<const T*>(args.logits.data) + start + row * args.logits.gap;
#pragma unroll 1
    for (int column = threadIdx.x * N - int(start % N); column < classes; column += step) {
      if (column + kStepsAhead * step < classes)
        prefetch_to_l2(logits + column + kStepsAhead * step);
      const Span<N, true> span(start + column, row, column, classes);
      body(span, column, span.template read<T>(args.logits).values());
    }
  }

  __device__ __forceinline__ Outcome<C> summarize(C own) const {
    C top = kLowest<C>;
    Sums<C, 3> sums = {};
    const C share = C(1) / args.classes, cutoff = kLeastExponent<C>;
    for_each_span([&](Span<N, true> span, int column, Pack<C, N> x) {
      const C before = top;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const bool is_other = span.has(i) && column + i != target;
        x[i] = is_other ? cap(x[i]).value : C(-INFINITY);
        top = top < x[i] ? x[i] : top;
        if (!kPlain && is_other && smoothing != 0) {
          const C part = weight(column + i) * share;
          sums[1] += part * (own - x[i]);
          sums[2] += part;
        }
      }
      C sum = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) sum += exp_above<C>(x[i] - top, cutoff);
      if (top != before) sums[0] *= exp_above<C>(before - top, cutoff);
      sums[0] += sum;
    });
    const C row_top = reduce_row(top, Max{});
    sums[0] *= exp_above<C>(top - row_top, cutoff);
    sums = reduce_row(sums, Sum{});
    return conclude<C>({row_top, sums[0], sums[1], sums[2]}, own, weight(target), smoothing,
                       args.classes);
  }

  __device__ __forceinline__ void differentiate(Statistics<C> statistics, C upstream) const {
    const C share = smoothing / args.classes;
    for_each_span([&](Span<N, true> span, int column, Pack<C, N> x) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Capped<C> logit = cap(x[i]);
        C term =
            exp_above<C>(logit.value - statistics.shift, kLeastExponent<C>) * statistics.factor;
        if (!kPlain && span.has(i)) term -= share * weight(column + i);
        x[i] = upstream * logit.slope * (column + i == target ? statistics.own : term);
      }
      span.template write<Out>(args.grad_logits.data, x);
    });
  }

  __device__ __forceinline__ void fill_gradient(C value) const {
    const int classes = args.classes;
    const int64_t start = row * args.classes;
    Pack<C, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value;
#pragma unroll 1
    for (int column = threadIdx.x * N - int(start % N); column < classes;
         column += blockDim.x * N) {
      Span<N, true>(start + column, row, column, classes)
          .template write<Out>(args.grad_logits.data, values);
    }
  }

  const CrossEntropy& args;
  C limit, inverse_limit, smoothing;
  int64_t row;
  int target;
};

template <class T, class Out, bool kPlain, class C = ComputeType<T>>
__global__ void __launch_bounds__(kThreads, 4)
    cross_entropy_rows(const CrossEntropy args, C limit, C inverse_limit, C smoothing) {
  const int64_t index = blockIdx.x, target = args.targets[index];
  const Row<T, Out, kPlain> row{args, limit, inverse_limit, smoothing, index, int(target)};
  const auto keep = [&](Outcome<C> outcome) {
    if (threadIdx.x != 0 || !args.losses) return;
    static_cast<C*>(args.losses)[index] = outcome.loss;
    if (args.statistics) static_cast<Statistics<C>*>(args.statistics)[index] = outcome.statistics;
  };
  if (target == args.ignore_index || target < 0 || target >= args.classes) {
    // An error would make the host wait.
    const C value = target == args.ignore_index ? 0 : NAN;
    keep({value, {}});
    if (args.grad_logits.data) row.fill_gradient(value);
    return;
  }
  Statistics<C> statistics;
  if (args.losses) {
    const int64_t place = index * (args.classes + args.logits.gap) + target;
    const T logit = static_cast<const T*>(args.logits.data)[place];
    const Outcome<C> outcome = row.summarize(row.cap(convert<C>(logit)).value);
    keep(outcome);
    statistics = outcome.statistics;
  } else {
    statistics = static_cast<const Statistics<C>*>(args.known_statistics)[index];
  }
  if (!args.grad_logits.data) return;
  __syncthreads();  // Every thread has read the target's logit, which may now be overwritten.
  row.differentiate(statistics, static_cast<const C*>(args.grad_losses)[index]);
}

void run(Context& context, const CrossEntropy& args) {
  if (args.classes > 1 << 30) fail("take a cross-entropy", "a GPU takes 2^30 classes at most");
  const DType out = args.grad_logits.data ? args.grad_logits.dtype : args.logits.dtype;
  dispatch_residual(out, args.logits.dtype, [&](auto gradient, auto logit) {
    using T = decltype(logit);
    using C = ComputeType<T>;
    dispatch_bool(args.cap == 0 && args.smoothing == 0, [&](auto plain) {
      launch(context, cross_entropy_rows<T, decltype(gradient), decltype(plain)::value>, args.rows,
             args.classes > kWidestForOneWarp ? kThreads : kWarpSize, 0, args, C(args.cap),
             C(args.cap == 0 ? 0 : 1 / args.cap), C(args.smoothing));
    });
  });
}

}  // namespace

void cross_entropy_forward(Context& context, const CrossEntropy& args) { run(context, args); }
void cross_entropy_backward(Context& context, const CrossEntropy& args) { run(context, args); }
void cross_entropy_both(Context& context, const CrossEntropy& args) { run(context, args); }

}  // namespace fusezoo::cuda
