// Moves rows between tensors of any dtype and strides, and scratch of the compute type C.
#pragma once

#include "attention/kernel.h"
#include "attention/product.h"
#include "det/lanes.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class C, class T>
constexpr bool kLoadsDirectly = std::is_same_v<C, ComputeType<T>>;

template <class T>
FUSEZOO_INLINE ComputeType<T> element_at(const char* address) {
  const T value = *reinterpret_cast<const T*>(address);
  if constexpr (sizeof(T) == 2) {
    return decode(Shorts{value.bits}, T{})[0];
  } else {
    return value;
  }
}

// Evenly spaced rows of a tensor.
struct Run {
  const Heads& tensor;
  char* start;
  int64_t rows, width;

  void announce(Lookahead& ahead) const {
    ahead.add(start, rows, tensor.row, width * tensor.column);
  }
};

// Calls body(row, column, lanes) for each vector. The usual widths get loops of a fixed length.
template <class C, class Body>
FUSEZOO_INLINE void for_each_piece(int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kChunk = 32;
  const int64_t whole = width & -kChunk;
  for (int64_t row = 0; whole && row < rows; ++row) {
    int64_t start = 0;
    do {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kChunk; i += kLanes<C>) body(row, start + i, AllLanes{});
    } while ((start += kChunk) < whole);
  }
  for (int64_t row = 0; whole < width && row < rows; ++row) {
    for_each_vector<C>(width - whole,
                       [&](int64_t i, auto lanes) FUSEZOO_LAMBDA { body(row, whole + i, lanes); });
  }
}

// Each row, times `factor`, is followed by zeros up to a whole vector.
template <class C>
void read(Run run, C factor, Matrix<C> target) {
  dispatch_float(run.tensor.dtype, [&](auto type) {
    using T = decltype(type);
    const char* start = run.start;
    const int64_t row_step = run.tensor.row, step = run.tensor.column;
    if constexpr (kLoadsDirectly<C, T>) {
      if (step == sizeof(T)) {
        return for_each_piece<C>(
            run.rows, run.width, [=](int64_t row, int64_t i, auto lanes) FUSEZOO_LAMBDA {
              const T* source = reinterpret_cast<const T*>(start + row * row_step);
              store(target.at(row, i), load<C>(source + i, lanes) * factor);
            });
      }
    }
    for (int64_t row = 0; row < run.rows; ++row) {
      C* out = target.at(row);
      if (run.width % kLanes<C>) store(out + run.width / kLanes<C> * kLanes<C>, Vec<C>{});
      for (int64_t i = 0; i < run.width; ++i)
        out[i] = element_at<T>(start + row * row_step + i * step) * factor;
    }
  });
}

// Writes dense rows, times `factor`, and tells whether all is finite. A rescue computes in double
// for a narrower tensor, and replaces only what came out infinite or NaN before.
template <class C>
bool write(Matrix<C> source, C factor, Run run) {
  bool finite = true;
  dispatch_float(run.tensor.dtype, [&](auto type) {
    using T = decltype(type);
    const auto target =
        [start = run.start, row_step = run.tensor.row](int64_t row, int64_t i)
            FUSEZOO_LAMBDA { return reinterpret_cast<T*>(start + row * row_step) + i; };
    if constexpr (kLoadsDirectly<C, T>) {
      Mask<C> spoilt{};
      for_each_piece<C>(run.rows, run.width,
                        [=, &spoilt](int64_t row, int64_t i, auto lanes) FUSEZOO_LAMBDA {
                          const Vec<C> values = only(lanes, load<C>(source.at(row, i)) * factor);
                          spoilt |= (Mask<C>)(values - values);
                          store(target(row, i), values, lanes);
                        });
      finite = !any(spoilt);
    } else if constexpr (sizeof(C) == 8) {
      for (int64_t row = 0; row < run.rows; ++row) {
        for (int64_t i = 0; i < run.width; ++i) {
          if (__builtin_isfinite(element_at<T>(reinterpret_cast<char*>(target(row, i))))) continue;
          write_one(target(row, i), *source.at(row, i) * factor);
        }
      }
    }
  });
  return finite;
}

// The rows of one head of keys or values, from row `first` on.
FUSEZOO_INLINE Run key_rows(const Attention& args, const Heads& tensor, int64_t head, int64_t first,
                            int64_t rows, int64_t width) {
  const int64_t offset = head / args.key_heads * tensor.batch + head % args.key_heads * tensor.head;
  return {tensor, tensor.data + offset + first * tensor.row, rows, width};
}

// Panels hold kPanel keys each, transposed: a row for each of their `width` features.
template <class C>
constexpr int64_t panel_size(int64_t width) {
  return round_up(width, kLanes<C>) * kPanel<C>;
}

// Transposes up to kLanes rows into the panels, as the keys from `key` on. Missing ones are zeros.
template <class C>
void transpose_into(C* panels, int64_t key, Matrix<C> source, int64_t rows, int64_t width) {
  C* target = panels + key / kPanel<C> * panel_size<C>(width) + key % kPanel<C>;
  for (int64_t column = 0; column < width; column += kLanes<C>) {
    for (int64_t row = rows; row < kLanes<C>; ++row) store(source.at(row, column), Vec<C>{});
    Vec<C> square[kLanes<C>];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<C>; ++i) square[i] = load<C>(source.at(i, column));
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<C>; ++i) store(target + (column + i) * kPanel<C>, square[i]);
  }
}

// Reads `run` into panels, by way of `rows`. With `keeps_rows` all of them stay there.
template <class C>
void read_panels(Run run, C* panels, Matrix<C> rows, bool keeps_rows) {
  for (int64_t key = 0; key < run.rows; key += kLanes<C>) {
    const int64_t count = lesser(kLanes<C>, run.rows - key);
    const Matrix<C> staged = rows.from(keeps_rows ? key : 0, 0);
    read<C>({run.tensor, run.start + key * run.tensor.row, count, run.width}, 1, staged);
    transpose_into(panels, key, staged, count, run.width);
  }
}

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
