#include "bias_gelu/shortcut.h"
#include "cpu/bundle.h"
#include "cpu/parallel.h"
// After the vector types, whose operations it uses.
#include "gates/activation.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class T, Activation kKind, bool kSlope, class V>
FUSEZOO_INLINE V activate(V x) {
  if constexpr (kKind == Activation::kSilu) {
    const Silu<T, V> silu(x);
    return kSlope ? silu.slope() : silu.value();
  } else {
    return gelu<T, kKind == Activation::kGeluTanh, kSlope>(x);
  }
}

// Calls body(row, column, count) on short runs that cover a matrix. Without gaps it is one row.
template <class Body>
void parallel_runs(int64_t rows, int64_t width, bool gaps, const Body& body) {
  constexpr int64_t kRun = 2048;
  if (!gaps) width *= rows, rows = 1;
  const int64_t runs = ceil_div(width, kRun);
  parallel_rows(rows * runs, lesser(width, kRun), [&](int64_t run) {
    const int64_t column = run % runs * kRun;
    body(run / runs, column, lesser(kRun, width - column));
  });
}

// Writes factor * (a * b) again, where that takes the slow path. A null `b` is 1.
template <class T, Activation kKind, bool kSlope>
[[gnu::noinline]] void rescue(int64_t count, const T* gate, const T* a, const T* b, T* output) {
  using C = ComputeType<T>;
  using Slow = Rescue<T, kKind, Vec<C>>;
  for (int64_t i = 0; i < count; i += kLanes<C>) {
    const FirstLanes part{static_cast<int>(lesser(kLanes<C>, count - i))};
    const bool whole = part.count == kLanes<C>;
    const auto read = [&](const T* source) FUSEZOO_LAMBDA {
      return whole ? load<C>(source + i) : load<C>(source + i, part);
    };
    const Vec<C> x = read(gate), first = read(a), second = b ? read(b) : splat<C>(1);
    const auto wanted = Slow::wanted(x, first * second);
    if (!any(wanted)) continue;
    const Vec<C> factor = activate<T, kKind, kSlope>(x);
    const Vec<C> result =
        wanted ? Slow::template product<kSlope>(x, factor, first, second) : read(output);
    whole ? store(output + i, result) : store(output + i, result, part);
  }
}

template <class T, Activation kKind>
void forward(const GateForward& args) {
  using C = ComputeType<T>;
  const auto run = [&](int64_t row, int64_t column, int64_t count) {
    const int64_t offset = row * args.width + column;
    const T* gate = static_cast<const T*>(args.gate.data) + offset + row * args.gate.gap;
    const T* up = static_cast<const T*>(args.up.data) + offset + row * args.up.gap;
    T* output = static_cast<T*>(args.output.data) + offset;
    Vec<C> lowest{};
    map_bundles<C>(
        count,
        [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
          prefetch_ahead(gate + i);
          const Vec<C> x = load<C>(gate + i, lanes);
          lowest = x < lowest ? x : lowest;
          return x;
        },
        [](auto x) FUSEZOO_LAMBDA { return activate<T, kKind, false>(x); },
        [&](int64_t i, auto lanes, Vec<C> value) FUSEZOO_LAMBDA {
          prefetch_ahead(up + i);
          prefetch_ahead(output + i);
          store(output + i, value * load<C>(up + i, lanes), lanes);
        });
    if constexpr (Rescue<T, kKind, Vec<C>>::kPossible) {
      if (any(lowest < C(-kTailStart<T, kKind>))) {
        rescue<T, kKind, false>(count, gate, up, nullptr, output);
      }
    }
  };
  parallel_runs(args.rows, args.width, args.gate.gap || args.up.gap, run);
}

template <class T, Activation kKind>
void backward(const GateBackward& args) {
  using C = ComputeType<T>;
  const auto run = [&](int64_t row, int64_t column, int64_t count) {
    const int64_t offset = row * args.width + column;
    const auto start = [&](ConstRows rows) {
      return static_cast<const T*>(rows.data) + offset + row * rows.gap;
    };
    const T *grad_output = start(args.grad_output), *gate = start(args.gate), *up = start(args.up);
    T* grad_gate = static_cast<T*>(args.grad_gate.data) + offset + row * args.grad_gap;
    T* grad_up = static_cast<T*>(args.grad_up.data) + offset + row * args.grad_gap;
    T* output = args.output.data ? static_cast<T*>(args.output.data) + offset : nullptr;
    Vec<C> lowest{}, total{};
    const auto gather = [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      prefetch_ahead(gate + i);
      const Vec<C> x = load<C>(gate + i, lanes);
      lowest = x < lowest ? x : lowest;
      return x;
    };
    const auto finish = [&](int64_t i, auto lanes, Vec<C> value, Vec<C> slope) FUSEZOO_LAMBDA {
      prefetch_ahead(grad_output + i);
      prefetch_ahead(up + i);
      prefetch_ahead(grad_gate + i);
      prefetch_ahead(grad_up + i);
      const Vec<C> dy = load<C>(grad_output + i, lanes), linear = load<C>(up + i, lanes);
      total += dy * linear;
      store(grad_gate + i, dy * linear * slope, lanes);
      store(grad_up + i, dy * value, lanes);
      if (output) store(output + i, value * linear, lanes);
    };
    // As map_bundles, with two results. The compiler shares what they have in common.
    int64_t done = 0;
    for (; done + kBundleSize * kLanes<C> <= count; done += kBundleSize * kLanes<C>) {
      const Bundle<C> x = bundle_of<C>(
          [&](int k) FUSEZOO_LAMBDA { return gather(done + k * kLanes<C>, AllLanes{}); });
      const Bundle<C> value = activate<T, kKind, false>(x), slope = activate<T, kKind, true>(x);
#pragma GCC unroll 4
      for (int k = 0; k < kBundleSize; ++k)
        finish(done + k * kLanes<C>, AllLanes{}, value.parts[k], slope.parts[k]);
    }
    for_each_vector<C>(count - done, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      const Vec<C> x = gather(done + i, lanes);
      finish(done + i, lanes, activate<T, kKind, false>(x), activate<T, kKind, true>(x));
    });
    if constexpr (Rescue<T, kKind, Vec<C>>::kPossible) {
      if (any(lowest < C(-kTailStart<T, kKind>)) || !all_finite(total)) {
        rescue<T, kKind, true>(count, gate, grad_output, up, grad_gate);
        rescue<T, kKind, false>(count, gate, grad_output, nullptr, grad_up);
        if (output) rescue<T, kKind, false>(count, gate, up, nullptr, output);
      }
    }
  };
  const bool gaps = args.grad_output.gap || args.gate.gap || args.up.gap || args.grad_gap;
  parallel_runs(args.rows, args.width, gaps, run);
}

}  // namespace

void gate_forward(Context&, const GateForward& args) {
  dispatch_gate(args.gate.dtype, args.activation,
                [&](auto type, auto kind) { forward<decltype(type), kind.value>(args); });
}

void gate_backward(Context&, const GateBackward& args) {
  dispatch_gate(args.gate.dtype, args.activation,
                [&](auto type, auto kind) { backward<decltype(type), kind.value>(args); });
}

}  // namespace fusezoo::FUSEZOO_TARGET
