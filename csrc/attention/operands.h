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
};

// Rows of one head are often pages apart, where the hardware's prefetcher does not look.
FUSEZOO_INLINE void prefetch_later_row(const char* now, int64_t row_step) {
  constexpr int64_t kRowsAhead = 8;
  prefetch(reinterpret_cast<const char*>(reinterpret_cast<intptr_t>(now) + kRowsAhead * row_step));
}

// Each row, times `factor`, is followed by zeros up to a whole vector.
template <class C>
void read(Run run, C factor, Matrix<C> target) {
  dispatch_float(run.tensor.dtype, [=](auto type) FUSEZOO_LAMBDA {
    using T = decltype(type);
    const int64_t row_step = run.tensor.row, step = run.tensor.column;
    for (int64_t row = 0; row < run.rows; ++row) {
      const char* source = run.start + row * row_step;
      C* out = target.at(row);
      if constexpr (kLoadsDirectly<C, T>) {
        if (step == sizeof(T)) {
          for_each_vector<C>(run.width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
            prefetch_later_row(source + i * sizeof(T), row_step);
            store(out + i, load<C>(reinterpret_cast<const T*>(source) + i, lanes) * factor);
          });
          continue;
        }
      }
      if (run.width % kLanes<C>) store(out + run.width / kLanes<C> * kLanes<C>, Vec<C>{});
      for (int64_t i = 0; i < run.width; ++i) out[i] = element_at<T>(source + i * step) * factor;
    }
  });
}

// Writes dense rows, times `factor`, and tells whether all is finite. A rescue computes in double
// for a narrower tensor, and replaces only what came out infinite or NaN before.
template <class C>
bool write(Matrix<C> source, C factor, Run run) {
  Vec<C> spoilt{};
  dispatch_float(run.tensor.dtype, [=, &spoilt](auto type) FUSEZOO_LAMBDA {
    using T = decltype(type);
    const int64_t row_step = run.tensor.row;
    Vec<C> residue{};
    for (int64_t row = 0; row < run.rows; ++row) {
      T* out = reinterpret_cast<T*>(run.start + row * row_step);
      if constexpr (kLoadsDirectly<C, T>) {
        Vec<C> in_row{};
        for_each_vector<C>(run.width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
          prefetch_later_row(reinterpret_cast<char*>(out + i), row_step);
          const Vec<C> values = only(lanes, load<C>(source.at(row, i)) * factor);
          in_row = mul_add(values, Vec<C>{}, in_row);
          store(out + i, values, lanes);
        });
        residue += in_row;
      } else if constexpr (sizeof(C) == 8) {
        for (int64_t i = 0; i < run.width; ++i) {
          if (!__builtin_isfinite(element_at<T>(reinterpret_cast<char*>(out + i)))) {
            write_one(out + i, *source.at(row, i) * factor);
          }
        }
      }
    }
    spoilt = residue;
  });
  return all_finite(spoilt);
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
