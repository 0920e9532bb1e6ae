#include "cuda/tiles.cuh"
// After the scalar operations, which it uses.
#include "gates/activation.h"

namespace fusezoo::cuda {
namespace {

template <class T, Activation kKind, class C = ComputeType<T>>
using Activated = std::conditional_t<kKind == Activation::kSilu, Silu<T, C>,
                                     Gelu<T, kKind == Activation::kGeluTanh, C>>;

// One copy, out of the way of the common path and its registers.
template <class C, Activation kKind, bool kSlope>
__device__ __attribute__((noinline)) C rescued(C x, C factor, C a, C b) {
  return Rescue<C, kKind, C>::template product<kSlope>(x, factor, a, b);
}

// factor * (a * b), where the factor is the activation or its slope at x.
template <class T, Activation kKind, bool kSlope, class C>
__device__ __forceinline__ C product(C x, C factor, C a, C b = 1) {
  using Slow = Rescue<T, kKind, C>;
  if constexpr (Slow::kPossible) {
    if (Slow::wanted(x, a * b)) return rescued<C, kKind, kSlope>(x, factor, a, b);
  }
  return a * b * factor;
}

template <class T, Activation kKind>
struct Gating {
  using C = ComputeType<T>;
  static constexpr int N = kSpanLength<T>, kLength = N, kSums = 0, kRowsInFlight = 2;
  using Values = Pack<C, N>;
  struct Loaded {
    Packed<T, N> gate, up;
  };

  __device__ int parameters(Span<N>) const { return 0; }
  template <class At>
  __device__ Loaded load(At span) const {
    return {span.template read<T>(args.gate), span.template read<T>(args.up)};
  }
  template <class At>
  __device__ void apply(At span, Loaded in, int, Values*) const {
    const Values x = in.gate.values();
    Values y = in.up.values();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      y[i] = product<T, kKind, false>(x[i], Activated<T, kKind>(x[i]).value(), y[i]);
    }
    span.template write<T>(args.output.data, y);
  }

  GateForward args;
};

template <class T, Activation kKind>
struct GatingBackward {
  using C = ComputeType<T>;
  static constexpr int N = kSpanLength<T>, kLength = N, kSums = 0, kRowsInFlight = 1;
  using Values = Pack<C, N>;
  struct Loaded {
    Packed<T, N> dy, gate, up;
  };

  __device__ int parameters(Span<N>) const { return 0; }
  template <class At>
  __device__ Loaded load(At span) const {
    return {span.template read<T>(args.grad_output), span.template read<T>(args.gate),
            span.template read<T>(args.up)};
  }
  template <class At>
  __device__ void apply(At span, Loaded in, int, Values*) const {
    Values x = in.gate.values(), dy = in.dy.values(), up = in.up.values();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const C gate = x[i];
      const Activated<T, kKind> activated(gate);
      x[i] = product<T, kKind, true>(gate, activated.slope(), dy[i], up[i]);
      dy[i] = product<T, kKind, false>(gate, activated.value(), dy[i]);
      up[i] = product<T, kKind, false>(gate, activated.value(), up[i]);
    }
    const int64_t gaps = span.row * args.grad_gap;
    span.template write<T>(static_cast<T*>(args.grad_gate.data) + gaps, x);
    span.template write<T>(static_cast<T*>(args.grad_up.data) + gaps, dy);
    span.template write<T>(args.output.data, up);
  }

  GateBackward args;
};

template <template <class, Activation> class Op, class Args>
void run(Context& context, const Args& args, bool gaps) {
  dispatch_gate(args.gate.dtype, args.activation, [&](auto type, auto kind) {
    launch_tiles(context, Op<decltype(type), decltype(kind)::value>{args}, args.rows, args.width,
                 gaps || args.gate.gap || args.up.gap);
  });
}

}  // namespace

void gate_forward(Context& context, const GateForward& args) { run<Gating>(context, args, false); }

void gate_backward(Context& context, const GateBackward& args) {
  run<GatingBackward>(context, args, args.grad_output.gap || args.grad_gap);
}

}  // namespace fusezoo::cuda
