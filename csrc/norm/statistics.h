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

// The threads that share the slow path's loops. On a CPU there is one.
struct OneThread {
  static constexpr int rank = 0, size = 1;
  double sum(double value) const { return value; }
  double max(double value) const { return value; }
};

// Statistics that hold for any finite row: it is shifted and scaled into [-1, 1], in double.
class SlowRow {
 public:
  SlowRow() = default;
  // x(i) gives element i.
  template <class Team, class Row>
  FUSEZOO_KERNEL_INLINE SlowRow(const Team& team, const Norm& norm, const Row& x) {
    double low = x(0), high = low;
    for (int64_t i = team.rank; i < norm.width; i += team.size) {
      low = fmin(low, x(i));
      high = fmax(high, x(i));
    }
    // Halves keep a difference of two doubles finite.
    low = -team.max(-low) / 2;
    high = team.max(high) / 2;
    shift_ = norm.rms ? 0 : low + (high - low) / 2;
    const double floor = sqrt(norm.eps) / 2;
    scale_ = 1 / fmax(fmax(high - shift_, shift_ - low), fmax(floor, 0x1p-1022));

    double sum = 0, squares = 0;
    for (int64_t i = team.rank; i < norm.width; i += team.size) sum += scaled(x(i));
    mean_ = norm.rms ? 0 : team.sum(sum) / norm.width;
    for (int64_t i = team.rank; i < norm.width; i += team.size) {
      const double centred = scaled(x(i)) - mean_;
      squares += centred * centred;
    }
    reciprocal_ = 1 / sqrt(team.sum(squares) / norm.width + floor * scale_ * (floor * scale_));
  }

  FUSEZOO_INLINE double normalized(double x) const { return (scaled(x) - mean_) * reciprocal_; }
  FUSEZOO_INLINE double over_deviation(double value) const {
    return value * (reciprocal_ / 2) * scale_;
  }

 private:
  FUSEZOO_INLINE double scaled(double x) const { return (x / 2 - shift_) * scale_; }

  double shift_, scale_, mean_, reciprocal_;
};

// A row's backward pass. Given x, and g = the output's gradient times the weight, `normalized` is
// the norm of x and `gradient` the input's gradient. This form holds for any finite row.
class SlowGradient {
 public:
  SlowGradient() = default;
  template <class Team, class Row, class Gradient>
  FUSEZOO_KERNEL_INLINE SlowGradient(const Team& team, const Norm& norm, const Row& x,
                                     const Gradient& g)
      : row_(team, norm, x) {
    double largest = 0, sum = 0, products = 0;
    for (int64_t i = team.rank; i < norm.width; i += team.size) largest = fmax(largest, fabs(g(i)));
    huge_ = team.max(largest) > 0x1p512;
    for (int64_t i = team.rank; i < norm.width; i += team.size) {
      const double term = shrunk(g(i));
      sum += term;
      products += term * normalized(x(i));
    }
    mean_ = norm.rms ? 0 : team.sum(sum) / norm.width;
    projection_ = team.sum(products) / norm.width;
  }

  FUSEZOO_INLINE double normalized(double x) const { return row_.normalized(x); }
  FUSEZOO_INLINE double gradient(double x, double g) const {
    const double result = row_.over_deviation(shrunk(g) - mean_ - normalized(x) * projection_);
    return huge_ ? result * 0x1p256 : result;
  }

 private:
  FUSEZOO_INLINE double shrunk(double g) const { return huge_ ? g * 0x1p-256 : g; }

  SlowRow row_;
  double mean_, projection_;
  bool huge_;
};

}  // namespace fusezoo::FUSEZOO_TARGET
