// Mid-sized matrices, one at a time: Gauss-Jordan elimination with partial pivoting, in panels of
// rows, so that nearly all the work is a matrix product held in registers.
#include "cpu/parallel.h"
#include "det/loops.h"
#include "det/scaled.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

constexpr int kPanel = 8;

// The table holds the transpose. Equal rows of the input then cancel exactly, and what is left in
// the table's place is the gradient.
template <class T>
class Panels {
 public:
  using V = Vec<T>;
  using Scale = Scaling<T>;

  explicit Panels(int n) : table_(n), n_(n) {}

  // Each returns false if its matrix needs the slow path.
  bool solve(const DetForwardArgs& args, int64_t index) {
    if (!eliminate<false>(matrix(args.input, index), 0)) return false;
    write_det<T>(args, index, det_);
    return true;
  }

  bool solve(const DetBackwardArgs& args, int64_t index) {
    const T* const input = matrix(args.input, index);
    det_ = {};
    if (!args.log && !eliminate<false>(input, 0)) return false;
    const auto scale = Scale::gradient_scale(static_cast<const T*>(args.weight.data)[index], det_);
    if (!eliminate<true>(input, scale.early)) return false;
    V spoilt{};
    for (int i = 0; i < n_; ++i) {
      T* const target =
          static_cast<T*>(args.grad.data) + (index * n_ + table_.origin_of_column(i)) * n_;
      for (int j = 0; j < n_; ++j) target[j] = scale.late(table_.at(i, j));
      for (int v = 0; v < table_.vectors; ++v) spoilt += table_.row(i)[v] * 0;
    }
    return all_finite(spoilt);
  }

 private:
  const T* matrix(ConstArray input, int64_t index) const {
    return static_cast<const T*>(input.data) + index * n_ * n_;
  }

  // Returns the least pivot that can be trusted.
  T read(const T* input) const {
    table_.start();
    V largest = splat(T{1});
    for (int i = 0; i < n_; ++i) {
      for (int j = 0; j < n_; ++j) table_.at(i, j) = input[j * n_ + i];
    }
    for (int i = 0; i < n_; ++i) {
      const V size = table_.largest_in_lanes(i, 0);
      largest = size > largest ? size : largest;
    }
    return largest_lane(largest) / kSafeSize<T>;
  }

  // Finds the determinant. With kInvert, leaves `scale` times the inverse, its rows permuted.
  // Whatever is not finite on the way to the determinant ends up in a pivot.
  template <bool kInvert>
  bool eliminate(const T* input, T scale) {
    const T floor = read(input);
    det_ = {};
    for (int top = 0; top < n_; top += kPanel) {
      const int bottom = lesser(top + kPanel, n_), left = kInvert ? 0 : top / kLanes<T>;
      for (int k = top; k < bottom; ++k) {
        const int column = table_.find(k, k, largest_lane(table_.largest_in_lanes(k, k)));
        if (column != k) table_.swap_columns(k, column, kInvert ? 0 : top);
        const T pivot = table_.at(k, k), size = pivot < 0 ? -pivot : pivot;
        if (!(size >= floor && size <= kSafeSize<T>)) return false;
        det_.multiply(column == k ? pivot : -pivot);
        clear_in_panel(k, top, bottom, left, scale);
      }
      if (kInvert) clear_outside_panel(0, top, top, bottom, left);
      clear_outside_panel(bottom, n_, top, bottom, left);
    }
    return true;
  }

  // Each column that is cleared takes on the identity's column, times `scale`.
  FUSEZOO_INLINE void clear_in_panel(int k, int top, int bottom, int left, T scale) const {
    const int vectors = table_.vectors, home = k / kLanes<T>;
    const auto is_k = lane_numbers<T>() == k % kLanes<T>;
    const T pivot = table_.at(k, k);
    V* const source = table_.row(k);
    source[home] = is_k ? splat(scale) : source[home];
    for (int v = left; v < vectors; ++v) source[v] /= pivot;  // a true division, to cancel exactly
    for (int i = top; i < bottom; ++i) {
      if (i == k) continue;
      V* const target = table_.row(i);
      const V factor = splat(-table_.at(i, k));
      target[home] = is_k ? V{} : target[home];
      for (int v = left; v < vectors; ++v) target[v] = mul_add(factor, source[v], target[v]);
    }
  }

  FUSEZOO_INLINE void clear_outside_panel(int begin, int end, int top, int bottom, int left) const {
    const int depth = bottom - top;
    for_each_block<4>(begin, end, [&](int first, auto rows) FUSEZOO_LAMBDA {
      T factors[rows][kPanel];
      for (int r = 0; r < rows; ++r) {
        for (int k = 0; k < kPanel; ++k) {
          if (depth < kPanel && k >= depth) break;
          factors[r][k] = -table_.at(first + r, top + k);
          table_.at(first + r, top + k) = 0;
        }
      }
      for_each_block<3>(left, table_.vectors, [&](int start, auto width) FUSEZOO_LAMBDA {
        subtract_tile<decltype(rows)::value, decltype(width)::value>(first, start, top, depth,
                                                                     factors);
      });
    });
  }

  template <int kRows, int kWidth>
  FUSEZOO_INLINE void subtract_tile(int first, int start, int top, int depth,
                                    const T (*factors)[kPanel]) const {
    V sums[kRows][kWidth];
#pragma GCC unroll 12
    for (int at = 0; at < kRows * kWidth; ++at) {
      sums[at / kWidth][at % kWidth] = table_.row(first + at / kWidth)[start + at % kWidth];
    }
    for (int k = 0; k < depth; ++k) {
      const V* const source = table_.row(top + k) + start;
#pragma GCC unroll 12
      for (int at = 0; at < kRows * kWidth; ++at) {
        V& sum = sums[at / kWidth][at % kWidth];
        sum = mul_add(splat(factors[at / kWidth][k]), source[at % kWidth], sum);
      }
    }
#pragma GCC unroll 12
    for (int at = 0; at < kRows * kWidth; ++at) {
      table_.row(first + at / kWidth)[start + at % kWidth] = sums[at / kWidth][at % kWidth];
    }
  }

  const Table<T> table_;
  const int n_;
  typename Scale::Product det_;
};

template <class T, class Args>
void run(const Args& args) {
  parallel_for(args.count, 1, [&](int64_t begin, int64_t end) {
    Panels<T> panels(args.n);
    for (int64_t index = begin; index < end; ++index) {
      if (!panels.solve(args, index)) rescue(args, index);
    }
  });
}

}  // namespace

void by_panels(const DetForwardArgs& args) {
  args.input.dtype == DType::kFloat32 ? run<float>(args) : run<double>(args);
}
void by_panels(const DetBackwardArgs& args) {
  args.input.dtype == DType::kFloat32 ? run<float>(args) : run<double>(args);
}

}  // namespace fusezoo::FUSEZOO_TARGET
