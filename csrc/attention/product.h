// The one matrix product of attention: a few rows by a few vectors, held in registers.
#pragma once

#include "cpu/memory.h"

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
};

template <class C, int kRows, int kVectors>
void product_of(const C* left, const C* right, C* out, int64_t depth, const Steps& steps) {
  const int64_t left_row = steps.left_row, left_depth = steps.left_depth, right_row = steps.right;
  Vec<C> sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (; depth > 0; --depth, left += left_depth, right += right_row) {
    Vec<C> terms[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) terms[v] = load<C>(right + v * kLanes<C>);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vec<C> factor = splat(left[row * left_row]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] = mul_add(factor, terms[v], sums[row][v]);
    }
  }
  const int64_t out_row = steps.out;
  const auto finish = [&](auto adds) FUSEZOO_LAMBDA {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        C* target = out + row * out_row + v * kLanes<C>;
        store(target, adds ? sums[row][v] + load<C>(target) : sums[row][v]);
      }
    }
  };
  steps.adds ? finish(std::true_type{}) : finish(std::false_type{});
}

template <class C>
using Product = decltype(&product_of<C, 1, 1>);

template <class C, int kRows>
constexpr Product<C> kWidths[] = {product_of<C, kRows, 1>, product_of<C, kRows, 2>,
                                  product_of<C, kRows, lesser(3, kPanelVectors)>,
                                  product_of<C, kRows, kPanelVectors>};

// The product of up to kGroupRows rows and kPanel columns, which it rounds up to whole vectors.
template <class C>
FUSEZOO_INLINE Product<C> product(int64_t rows, int64_t columns) {
  static constexpr const Product<C>* kHeights[] = {kWidths<C, 1>, kWidths<C, 2>, kWidths<C, 3>,
                                                   kWidths<C, 4>, kWidths<C, 5>, kWidths<C, 6>};
  return kHeights[rows - 1][static_cast<uint64_t>(columns - 1) / kLanes<C>];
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
