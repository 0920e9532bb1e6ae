#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "rotary/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// Lane i of the result is lane `from[i]` of `value`.
template <class C>
FUSEZOO_INLINE Vec<C> shuffled(Vec<C> value, Mask<C> from) {
#if defined(__clang__)
  Vec<C> result;
  for (int lane = 0; lane < kLanes<C>; ++lane) result[lane] = value[from[lane]];
  return result;
#else
  return __builtin_shuffle(value, from);
#endif
}

template <class T, class Table>
FUSEZOO_INLINE void turn_halves(const Rotary& args, const T* input, const Table* cos,
                                const Table* sin, T* output) {
  using C = ComputeType<T>;
  const int64_t pairs = args.pairs, second = args.per_feature ? pairs : 0;
  const Table *sin_a = sin + (args.transposed ? second : 0),
              *sin_b = sin + (args.transposed ? 0 : second);
  const C sign = args.transposed ? -1 : 1;
  for_each_vector<C>(pairs, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
    const Vec<C> a = load<C>(input + i, lanes), b = load<C>(input + pairs + i, lanes);
    const Vec<C> cos_a = load<C>(cos + i, lanes), to_a = load<C>(sin_a + i, lanes) * sign;
    const Vec<C> cos_b = second ? load<C>(cos + second + i, lanes) : cos_a;
    const Vec<C> to_b = second ? load<C>(sin_b + i, lanes) * sign : to_a;
    store(output + i, mul_add(-b, to_a, a * cos_a), lanes);
    store(output + pairs + i, mul_add(a, to_b, b * cos_b), lanes);
  });
}

template <class T, class Table>
FUSEZOO_INLINE void turn_neighbours(const Rotary& args, const T* input, const Table* cos,
                                    const Table* sin, T* output) {
  using C = ComputeType<T>;
  const Mask<C> lane = lane_numbers<C>(), partner = lane ^ 1;
  const Vec<C> even_sign = splat<C>(args.transposed ? 1 : -1);
  const Vec<C> sign = lane & 1 ? -even_sign : even_sign;
  const auto turn = [&](int64_t i, auto lanes, Vec<C> cosines, Vec<C> sines) FUSEZOO_LAMBDA {
    const Vec<C> x = load<C>(input + i, lanes);
    store(output + i, mul_add(shuffled<C>(x, partner), sines * sign, x * cosines), lanes);
  };
  if (args.per_feature) {
    return for_each_vector<C>(2 * args.pairs, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      const Vec<C> sines = load<C>(sin + i, lanes);
      turn(i, lanes, load<C>(cos + i, lanes),
           args.transposed ? shuffled<C>(sines, partner) : sines);
    });
  }
  // A vector of angles serves two vectors of features.
  for_each_vector<C>(args.pairs, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
    const Vec<C> cosines = load<C>(cos + i, lanes), sines = load<C>(sin + i, lanes);
    const auto turn_part = [&](int part, auto part_lanes) FUSEZOO_LAMBDA {
      const Mask<C> from = (lane + part * kLanes<C>) >> 1;
      turn(2 * i + part * kLanes<C>, part_lanes, shuffled<C>(cosines, from),
           shuffled<C>(sines, from));
    };
    if constexpr (std::is_same_v<decltype(lanes), AllLanes>) {
      turn_part(0, lanes);
      turn_part(1, lanes);
    } else {
      const int rest = 2 * lanes.count - kLanes<C>;
      rest < 0 ? turn_part(0, FirstLanes{2 * lanes.count}) : turn_part(0, AllLanes{});
      if (rest > 0) turn_part(1, FirstLanes{rest});
    }
  });
}

// The copy of the arguments is one that no store can reach, so they stay in registers.
template <class T, class Table, bool kInterleaved>
void turn_rows(const Rotary args, int64_t row, int64_t end) {
  const int64_t width = args.width, turned = 2 * args.pairs;
  T* output = static_cast<T*>(args.output.data) + row * width;
  int64_t index[kRotaryDims];
  for (int64_t dim = 0, rest = row; dim < kRotaryDims; rest /= args.sizes[dim++]) {
    index[dim] = rest % args.sizes[dim];
  }
  const auto offset_in = [&](const SteppedRows& rows) FUSEZOO_LAMBDA {
    int64_t offset = 0;
    for (int dim = 0; dim < kRotaryDims; ++dim) offset += index[dim] * rows.steps[dim];
    return offset;
  };
  while (row < end) {
    const T* input = static_cast<const T*>(args.input.data) + offset_in(args.input);
    const Table* cos = static_cast<const Table*>(args.cos.data) + offset_in(args.cos);
    const Table* sin = static_cast<const Table*>(args.sin.data) + offset_in(args.sin);
    for (const int64_t stop = lesser(end, row + args.sizes[0] - index[0]); row < stop; ++row) {
      for (int64_t i = 0; i < width; i += 64 / sizeof(T)) {
        prefetch_ahead(input + i);
        prefetch_ahead(output + i);
      }
      kInterleaved ? turn_neighbours(args, input, cos, sin, output)
                   : turn_halves(args, input, cos, sin, output);
      if (turned < width) {
        __builtin_memcpy(output + turned, input + turned, (width - turned) * sizeof(T));
      }
      input += args.input.steps[0], cos += args.cos.steps[0], sin += args.sin.steps[0];
      output += width;
    }
    index[0] = 0;
    for (int dim = 1; dim < kRotaryDims && ++index[dim] == args.sizes[dim]; ++dim) index[dim] = 0;
  }
}

}  // namespace

void rotary(Context&, const Rotary& args) {
  int64_t rows = args.width > 0;
  for (int64_t size : args.sizes) rows *= size;
  dispatch_residual(args.input.dtype, args.cos.dtype, [&](auto type, auto table) {
    dispatch_bool(args.interleaved, [&](auto interleaved) {
      parallel_for(rows, 2 * row_grain(args.width), [&](int64_t begin, int64_t end) {
        turn_rows<decltype(type), decltype(table), interleaved.value>(args, begin, end);
      });
    });
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
