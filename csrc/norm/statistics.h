// A row's statistics: the fast form, the test of whether it can be trusted, and the slow form.
#pragma once

#include <math.h>

#include "norm/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// `drift` and `mean_square` are the means of d and d^2, where d is the row less its rounded mean.
// Gives -1 if the squares overflowed, underflowed or cancel, and for NaN.
template <class C>
FUSEZOO_INLINE C reciprocal_deviation(C drift, C mean_square, C eps) {
  constexpr C kSmallest = sizeof(C) == 4 ? 0x1p-100 : 0x1p-900;
  const C variance = mean_square - drift * drift, total = variance + eps;
  if (!(drift * drift <= variance && total > kSmallest && total * 0 == 0)) return -1;
  if constexpr (sizeof(C) == 4) {
    return 1 / sqrtf(total);
  } else {
    return 1 / sqrt(total);
  }
}

// Statistics that hold for any finite row: it is shifted and scaled into [-1, 1], in double.
class SlowRow {
 public:
  // x(i) gives element i.
  template <class Row>
  FUSEZOO_INLINE SlowRow(const Norm& norm, const Row& x) {
    double low = x(0), high = low;
    for (int64_t i = 1; i < norm.width; ++i) {
      const double value = x(i);
      low = value < low ? value : low;
      high = value > high ? value : high;
    }
    // Halving keeps a difference of two doubles finite.
    halving_ = high > 1 || low < -1 ? 0.5 : 1;
    low *= halving_;
    high *= halving_;
    shift_ = norm.rms ? 0 : low + (high - low) / 2;
    const double floor = sqrt(norm.eps) * halving_;
    size_ = fmax(fmax(high - shift_, shift_ - low), floor);

    double sum = 0, squares = 0;
    for (int64_t i = 0; i < norm.width && !norm.rms; ++i) sum += scaled(x(i));
    mean_ = sum / norm.width;
    for (int64_t i = 0; i < norm.width; ++i) {
      const double centred = scaled(x(i)) - mean_;
      squares += centred * centred;
    }
    reciprocal_ = 1 / sqrt(squares / norm.width + floor / size_ * (floor / size_));
  }

  FUSEZOO_INLINE double normalized(double x) const { return (scaled(x) - mean_) * reciprocal_; }
  FUSEZOO_INLINE double over_deviation(double value) const {
    return value * (reciprocal_ * halving_) / size_;
  }

 private:
  FUSEZOO_INLINE double scaled(double x) const { return (x * halving_ - shift_) / size_; }

  double halving_, shift_, size_, mean_, reciprocal_;
};

// The input gradient of any finite row.
class SlowGradient {
 public:
  // g(i) gives element i of the output's gradient times the weight.
  template <class Row, class Gradient>
  FUSEZOO_INLINE SlowGradient(const Norm& norm, const Row& x, const Gradient& g) : row(norm, x) {
    for (int64_t i = 0; i < norm.width; ++i) size_ = fmax(size_, fabs(g(i)));
    for (int64_t i = 0; i < norm.width; ++i) {
      const double term = g(i) / size_;
      mean_ += term;
      projection_ += term * row.normalized(x(i));
    }
    mean_ = norm.rms ? 0 : mean_ / norm.width;
    projection_ /= norm.width;
  }

  FUSEZOO_INLINE double at(double x, double g) const {
    return row.over_deviation(g / size_ - mean_ - row.normalized(x) * projection_) * size_;
  }

  SlowRow row;

 private:
  double size_ = 1, mean_ = 0, projection_ = 0;
};

}  // namespace fusezoo::FUSEZOO_TARGET
