// The CPU's slow path in three steps, since singular matrices are everyday input: a look for zero
// or repeated lines, then the elimination of rescue.h in plain doubles, and only then that itself.
#include <fenv.h>

#include "det/loops.h"
#include "det/rescue.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

struct OneThread {
  static constexpr int kSize = 1;
  int rank() const { return 0; }
  void sync() const {}
};

// Counts, up to `enough`, the lines that are zero or repeat an earlier one. Each costs a rank.
template <class T>
int idle_lines(const T* matrix, int n, int line_step, int step, int enough) {
  int count = 0;
  for (int i = n - 1; i >= 0 && count < enough; --i) {
    const T* const line = matrix + i * line_step;
    int lead = 0;
    while (lead < n && line[lead * step] == 0) ++lead;
    bool idle = lead == n;
    for (const T* other = matrix; other < line && !idle; other += line_step) {
      idle = other[lead * step] == line[lead * step] && other[i * step] == line[i * step];
      for (int j = 0; j < n && idle; ++j) idle = other[j * step] == line[j * step];
    }
    count += idle;
  }
  return count;
}

template <class T>
bool plainly_lacks_rank(const T* matrix, int n, int lack) {
  return idle_lines(matrix, n, n, 1, lack) == lack || idle_lines(matrix, n, 1, n, lack) == lack;
}

template <class T>
bool is_finite(const T* values, int count) {
  int spoilt = 0;
  for (int at = 0; at < count; ++at) spoilt |= values[at] - values[at] != 0;
  return !spoilt;
}

// Powers of two change no rounding. So unless something overflows or underflows, which the
// processor's flags tell, rescaled doubles have the mantissas that unbounded numbers would.
class Bareiss {
 public:
  explicit Bareiss(int n) : n_(n), table_(n), rows_(n), row_scales_(n), column_scales_(n) {}

  // Returns whether the results hold.
  template <class T>
  bool run(const T* matrix, bool cofactors) {
    constexpr int kOutOfRange = FE_OVERFLOW | FE_UNDERFLOW;
    if (fetestexcept(kOutOfRange)) feclearexcept(kOutOfRange);
    read(matrix);
    eliminate(cofactors);
    return !fetestexcept(kOutOfRange);
  }

  template <class T>
  void write_cofactors(Unbounded scale, T* grad) const {
    for (int i = 0; i < n_; ++i) {
      for (int j = 0; j < n_; ++j) {
        const int row = rows_.data[i], column = table_.origin_of_column(j);
        const int exponent = exponent_ - row_scales_.data[row] - column_scales_.data[column];
        const Unbounded cofactor = Unbounded::of(sign * table_.at(j, i), exponent);
        grad[row * n_ + column] = static_cast<T>((scale * cofactor).value());
      }
    }
  }

  Unbounded det;
  int sign;  // of the pivots' permutation; 0 below rank n - 1, where every cofactor is zero

 private:
  using V = Vec<double>;
  using Shift = Scaling<double>::Shift;

  // Divides `count` entries by the power of two of the largest, and returns its exponent.
  static int normalize(double* entries, int count, int64_t step) {
    double largest = 0;
    for (int j = 0; j < count; ++j) {
      const double size = fabs(entries[j * step]);
      largest = size > largest ? size : largest;
    }
    int exponent = 0;
    frexp(largest, &exponent);
    const Shift shift(-exponent);
    for (int j = 0; j < count; ++j) entries[j * step] = shift(entries[j * step]);
    return exponent;
  }

  template <class T>
  [[gnu::noinline]] void read(const T* matrix) {
    table_.start();
    exponent_ = 0;
    for (int i = 0; i < n_; ++i) {
      for (int j = 0; j < n_; ++j) table_.at(i, j) = matrix[i * n_ + j];
      exponent_ += row_scales_.data[i] = normalize(&table_.at(i, 0), n_, 1);
      rows_.data[i] = i;
    }
    const int64_t stride = (table_.row(1) - table_.row(0)) * kLanes<double>;
    for (int j = 0; j < n_; ++j) {
      exponent_ += column_scales_.data[j] = normalize(&table_.at(0, j), n_, stride);
    }
  }

  void swap_in_pivot(int k) {
    int row = k;
    double best = 0;
    for (int i = k; i < n_; ++i) {
      const V sizes = table_.largest_in_lanes(i, k);
      if (any(sizes > best)) best = largest_lane(sizes), row = i;
    }
    const int column = table_.find(row, k, best);
    if (column != k) table_.swap_columns(k, column, 0), sign = -sign;
    if (row == k) return;
    for (int v = 0; v < table_.vectors; ++v) swap_values(table_.row(k)[v], table_.row(row)[v]);
    swap_values(rows_.data[k], rows_.data[row]);
    sign = -sign;
  }

  // With `cofactors`, leaves the adjugate of the permuted matrix in the table.
  [[gnu::noinline]] void eliminate(bool cofactors) {
    sign = 1;
    double previous = 1;
    for (int k = 0; k < n_; ++k) {
      swap_in_pivot(k);
      const double pivot = table_.at(k, k);
      det = Unbounded::of(sign * pivot, exponent_);
      if (pivot == 0 && k < n_ - 1) sign = 0;
      if (sign == 0) return;

      // Every entry is a minor, and each step rescales them all so that its pivot is near 1.
      int shift = 0;
      const double next = frexp(pivot, &shift), rescale = Shift(-shift)(1),
                   divisor = previous / rescale;
      const int vectors = table_.vectors, left = cofactors ? 0 : k / kLanes<double>;
      V* const source = table_.row(k);
      for (int i = cofactors ? 0 : k + 1; i < n_; ++i) {
        if (i == k) continue;
        const double lead = table_.at(i, k);
        V* const target = table_.row(i);
        for (int v = left; v < vectors; ++v) {
          target[v] = (target[v] * pivot - source[v] * lead) / divisor;
        }
        if (cofactors) table_.at(i, k) = -lead * rescale;
      }
      table_.at(k, k) = previous;
      for (int v = left; v < vectors; ++v) source[v] *= rescale;
      previous = next;
      exponent_ += shift;
    }
  }

  const int n_;
  const Table<double> table_;
  const HeapArray<int> rows_, row_scales_, column_scales_;
  int exponent_;  // of the whole table
};

template <class T>
bool try_in_range(const DetForwardArgs& args, int64_t index) {
  const int n = args.n;
  const T* const matrix = static_cast<const T*>(args.input.data) + index * n * n;
  Unbounded det = Unbounded::of(0);
  if (!is_finite(matrix, n * n)) {
    det = {NAN, 0};
  } else if (!plainly_lacks_rank(matrix, n, 1)) {
    Bareiss bareiss(n);
    if (!bareiss.run(matrix, false)) return false;
    det = bareiss.det;
  }
  write_det<T>(args, index, det);
  return true;
}

template <class T>
bool try_in_range(const DetBackwardArgs& args, int64_t index) {
  const int n = args.n;
  const T* const matrix = static_cast<const T*>(args.input.data) + index * n * n;
  const T weight = static_cast<const T*>(args.weight.data)[index];
  T* const grad = static_cast<T*>(args.grad.data) + index * n * n;
  const auto fill = [&](T value) {
    for (int at = 0; at < n * n; ++at) grad[at] = value;
    return true;
  };
  if (!is_finite(matrix, n * n) || !is_finite(&weight, 1)) return fill(NAN);
  if (weight == 0) return fill(0);
  if (plainly_lacks_rank(matrix, n, args.log ? 1 : 2)) return fill(args.log ? NAN : 0);
  Bareiss bareiss(n);
  if (!bareiss.run(matrix, true)) return false;
  if (args.log && bareiss.det.mantissa == 0) return fill(NAN);
  if (bareiss.sign == 0) return fill(0);
  const Unbounded scale = Unbounded::of(weight);
  bareiss.write_cofactors(args.log ? scale / bareiss.det : scale, grad);
  return true;
}

template <class T, class Args>
void rescue_as(const Args& args, int64_t index) {
  if (try_in_range<T>(args, index)) return;
  const HeapArray<Rescue<kMaxCpuOrder>> unbounded(1);
  if constexpr (std::is_same_v<Args, DetForwardArgs>) {
    unbounded.data->forward<T>(OneThread{}, args, index);
  } else {
    unbounded.data->backward<T>(OneThread{}, args, index);
  }
}

template <class Args>
void dispatch(const Args& args, int64_t index) {
  const bool is_single = args.input.dtype == DType::kFloat32;
  is_single ? rescue_as<float>(args, index) : rescue_as<double>(args, index);
}

}  // namespace

void rescue(const DetForwardArgs& args, int64_t index) { dispatch(args, index); }
void rescue(const DetBackwardArgs& args, int64_t index) { dispatch(args, index); }

}  // namespace fusezoo::FUSEZOO_TARGET
