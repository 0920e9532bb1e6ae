// The one matrix product of attention: a few rows by a few vectors, held in registers.
#pragma once

#include "attention/lookahead.h"
#include "cpu/memory.h"
#include "det/lanes.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// Their product, a row of the right factor and one splat just fit the registers.
constexpr int kGroupRows = 6, kPanelVectors = kVectorBytes == 64 ? 4 : 2;
template <class C>
constexpr int kPanel = kPanelVectors * kLanes<C>;

template <class C>
struct Matrix {
  C* data;
  int64_t stride;

  FUSEZOO_INLINE C* at(int64_t row, int64_t column = 0) const {
    return data + row * stride + column;
  }
  FUSEZOO_INLINE Matrix from(int64_t row, int64_t column) const {
    return {at(row, column), stride};
  }
};

// What the products of one loop share. The left factor's steps say whether it is transposed.
struct Steps {
  int64_t left_row, left_depth, right, out;
  bool adds;
  Lookahead& ahead;
};

// How far a product goes in depth for each line that it prefetches.
constexpr int kStepsPerLine = kVectorBytes == 64 ? 2 : 4;

// sum += a * b, in place. Left to choose, GCC moves the sums about in an unrolled loop, and spills.
template <class V>
FUSEZOO_INLINE V accumulated(V sum, V a, V b) {
#if defined(__AVX2__)
  if constexpr (sizeof(sum[0]) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  if constexpr (sizeof(sum[0]) == 8) asm("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return mul_add(a, b, sum);
#endif
}

// Hides how a value came about, so that the compiler keeps it and does not derive it again.
template <class T>
FUSEZOO_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// Multiplies `groups` groups of kRows rows, one after the other, by the same right factor.
template <class C, int kRows, int kVectors>
void product_of(const C* left, const C* right, C* out, int64_t groups, int64_t depth,
                const Steps& steps) {
  const int64_t left_row = steps.left_row, left_depth = steps.left_depth, right_row = steps.right;
  int64_t offsets[kRows] = {};
#pragma GCC unroll 6
  for (int row = 1; row < kRows; ++row) offsets[row] = opaque(row * left_row * int64_t{sizeof(C)});
  for (; groups > 0; --groups, left += kRows * left_row) {
    const C *factors = left, *terms = right;
    Vec<C> sums[kRows][kVectors] = {};
    const auto step = [&]() FUSEZOO_LAMBDA {
      Vec<C> loaded[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) loaded[v] = load<C>(terms + v * kLanes<C>);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Vec<C> factor = splat(
            *reinterpret_cast<const C*>(reinterpret_cast<const char*>(factors) + offsets[row]));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          sums[row][v] = accumulated(sums[row][v], factor, loaded[v]);
      }
      factors = opaque(factors + left_depth);
      terms = opaque(terms + right_row);
    };
    int64_t rounds = static_cast<uint64_t>(depth) / kStepsPerLine;
    for (Lines lines = steps.ahead.take(rounds); rounds > 0; --rounds, lines.first += lines.step) {
      __builtin_prefetch(reinterpret_cast<const void*>(lines.first), 0, 2);
#pragma GCC unroll 4
      for (int i = 0; i < kStepsPerLine; ++i) step();
    }
#pragma GCC unroll 1
    for (int64_t i = depth & (kStepsPerLine - 1); i > 0; --i) step();

    const int64_t out_row = steps.out;
    const auto finish = [&](auto adds) FUSEZOO_LAMBDA {
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row, out += out_row) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          C* target = out + v * kLanes<C>;
          store(target, adds ? sums[row][v] + load<C>(target) : sums[row][v]);
        }
      }
    };
    steps.adds ? finish(std::true_type{}) : finish(std::false_type{});
  }
}

template <class C>
using Product = decltype(&product_of<C, 1, 1>);

template <class C, int kRows>
constexpr Product<C> kWidths[] = {product_of<C, kRows, 1>, product_of<C, kRows, 2>,
                                  product_of<C, kRows, lesser(3, kPanelVectors)>,
                                  product_of<C, kRows, kPanelVectors>};

// Multiplies any number of rows by up to kPanel columns, which it rounds up to whole vectors.
template <class C>
FUSEZOO_INLINE void multiply(const C* left, const C* right, C* out, int64_t rows, int64_t columns,
                             int64_t depth, const Steps& steps) {
  static constexpr const Product<C>* kHeights[] = {kWidths<C, 1>, kWidths<C, 2>, kWidths<C, 3>,
                                                   kWidths<C, 4>, kWidths<C, 5>, kWidths<C, 6>};
  const int64_t width = static_cast<uint64_t>(columns - 1) / kLanes<C>;
  const int64_t groups = static_cast<uint32_t>(rows) / kGroupRows, done = groups * kGroupRows;
  if (groups) kHeights[kGroupRows - 1][width](left, right, out, groups, depth, steps);
  if (done == rows) return;
  kHeights[rows - done - 1][width](left + done * steps.left_row, right, out + done * steps.out, 1,
                                   depth, steps);
}

// Lane i of the result combines the lanes of rows[i]. It uses up `rows`.
template <class C, class Combine>
FUSEZOO_INLINE Vec<C> fold(Vec<C>* rows, const Combine& combine) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<C>>{};
#pragma GCC unroll 4
  for (int half = kLanes<C> / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      rows[i] = combine(interleave<0>(rows[i], rows[i + half], kEachLane),
                        interleave<kLanes<C> / 2>(rows[i], rows[i + half], kEachLane));
    }
  }
  return rows[0];
}

// out[i] = `left` dot row i of `right`, for `rows` of them and then up to a whole vector. With one
// query this is cheaper than to transpose the keys.
template <class C>
void dot_rows(const C* left, Matrix<C> right, int64_t rows, int64_t width, C* out) {
  for (int64_t first = 0; first < rows; first += kLanes<C>) {
    Vec<C> sums[kLanes<C>] = {};
    const int64_t last = lesser(rows - first, kLanes<C>) - 1;
    for (int64_t column = 0; column < width; column += kLanes<C>) {
      const Vec<C> factor = load<C>(left + column);
      const C* row = right.at(first, column);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<C>; ++i) {
        sums[i] = mul_add(factor, load<C>(row), sums[i]);
        prefetch(row + kLanes<C> * right.stride);
        row += i < last ? right.stride : 0;
      }
    }
    store(out + first, fold<C>(sums, [](auto a, auto b) { return a + b; }));
  }
}

// How many of the `remaining` columns to take next. A last panel of one vector would be slow.
template <class C>
FUSEZOO_INLINE int64_t next_panel(int64_t remaining) {
  const bool leaves_one = ceil_div(remaining, kLanes<C>) == kPanelVectors + 1;
  return lesser(remaining, kPanel<C> - (leaves_one ? kLanes<C> : 0));
}

// A stride that spreads one panel's rows over all sets of the cache.
template <class C>
constexpr int64_t stride_for(int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(C);
  return width <= kPanel<C> ? round_up(width, kLanes<C>) : round_up(width, kLine) | kLine;
}

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
