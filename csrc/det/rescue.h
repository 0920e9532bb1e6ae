// The slow path, for a matrix that is singular or whose LU left the range of its dtype.
//
// Fraction-free (Bareiss) Gauss-Jordan elimination with complete pivoting. Every entry stays a
// minor of the input, so small integers give exact results, and the last pivot is never a divisor,
// so it may be zero. ops/reference/_unbounded.py is the same algorithm in torch.
//
// A Team shares the rows out: it has a `rank()`, a `kSize` and a barrier `sync()`.
#pragma once

#include "det/unbounded.h"

namespace fusezoo::FUSEZOO_TARGET {

template <int kMaxOrder>
class Rescue {
 public:
  template <class T, class Team>
  FUSEZOO_INLINE void forward(Team team, const DetForwardArgs& args, int64_t index) {
    const int n = args.n;
    Unbounded det{NAN, 0};
    if (load(team, static_cast<const T*>(args.input.data) + index * n * n, n)) {
      det = eliminate(team, n, false).det;
    }
    if (team.rank() == 0) write_det<T>(args, index, det);
    team.sync();
  }

  template <class T, class Team>
  FUSEZOO_INLINE void backward(Team team, const DetBackwardArgs& args, int64_t index) {
    const int n = args.n;
    const T weight = static_cast<const T*>(args.weight.data)[index];
    const bool finite = load(team, static_cast<const T*>(args.input.data) + index * n * n, n) &&
                        weight - weight == 0;
    Outcome outcome{};
    if (finite && weight != 0) outcome = eliminate(team, n, true);
    const bool undefined = !finite || (args.log && weight != 0 && outcome.det.mantissa == 0);

    T* grad = static_cast<T*>(args.grad.data) + index * n * n;
    if (undefined || outcome.sign == 0) {
      for (int at = team.rank(); at < n * n; at += Team::kSize) grad[at] = undefined ? NAN : 0;
    } else {
      Unbounded scale = Unbounded::of(weight * outcome.sign);
      if (args.log) scale = scale / outcome.det;
      for (int at = team.rank(); at < n * n; at += Team::kSize) {
        const Unbounded cofactor = table_[row_of_column_[at % n]][column_of_row_[at / n]];
        grad[at] = static_cast<T>((scale * cofactor).value());
      }
    }
    team.sync();
  }

 private:
  static constexpr int kUnused = -1;

  struct Outcome {
    Unbounded det;
    int sign;  // of the pivots' permutation; 0 below rank n - 1, where every cofactor is zero
  };

  // Returns whether the matrix is finite.
  template <class T, class Team>
  FUSEZOO_INLINE bool load(Team team, const T* matrix, int n) {
    for (int i = team.rank(); i < n; i += Team::kSize) {
      int top = Unbounded::kExponentOfZero;
      finite_[i] = true;
      for (int j = 0; j < n; ++j) {
        const T entry = matrix[i * n + j];
        finite_[i] &= entry - entry == 0;
        table_[i][j] = Unbounded::of(entry);
        top = greater(top, table_[i][j].exponent);
      }
      row_scale_[i] = top;
      column_of_row_[i] = row_of_column_[i] = kUnused;
    }
    team.sync();
    for (int j = team.rank(); j < n; j += Team::kSize) {
      int top = Unbounded::kExponentOfZero;
      for (int i = 0; i < n; ++i) top = greater(top, table_[i][j].exponent - row_scale_[i]);
      column_scale_[j] = top;
    }
    team.sync();
    bool finite = true;
    for (int i = 0; i < n; ++i) finite &= finite_[i];
    return finite;
  }

  // Entries are compared as if rows and columns had been brought to one scale.
  FUSEZOO_INLINE void nominate_pivot(int i, int n) {
    best_score_[i] = -INFINITY;
    if (column_of_row_[i] != kUnused) return;
    for (int j = 0; j < n; ++j) {
      const Unbounded entry = table_[i][j];
      const int scale = entry.mantissa == 0 ? 0 : row_scale_[i] + column_scale_[j];
      const double score = entry.exponent - scale + fabs(entry.mantissa);
      if (row_of_column_[j] == kUnused && score > best_score_[i]) {
        best_score_[i] = score;
        best_column_[i] = j;
      }
    }
  }

  // With `cofactors`, leaves them in the table, permuted and short of `sign`.
  template <class Team>
  FUSEZOO_INLINE Outcome eliminate(Team team, int n, bool cofactors) {
    Unbounded pivot{1, 0};
    for (int step = 0; step < n; ++step) {
      const Unbounded previous = pivot;
      if (previous.mantissa == 0) return {Unbounded::of(0), 0};
      for (int i = team.rank(); i < n; i += Team::kSize) nominate_pivot(i, n);
      team.sync();
      int r = 0;
      for (int i = 1; i < n; ++i) r = best_score_[i] > best_score_[r] ? i : r;
      const int c = best_column_[r];
      pivot = table_[r][c];
      if (team.rank() == 0) column_of_row_[r] = c, row_of_column_[c] = r;
      team.sync();

      for (int i = team.rank(); i < n; i += Team::kSize) {
        const Unbounded lead = table_[i][c];
        table_[i][c] = i == r ? previous : -lead;
        if (i == r || (!cofactors && column_of_row_[i] != kUnused)) continue;
        for (int j = 0; j < n; ++j) {
          if (j == c || (!cofactors && row_of_column_[j] != kUnused)) continue;
          table_[i][j] = (table_[i][j] * pivot - lead * table_[r][j]) / previous;
        }
      }
    }
    team.sync();
    int sign = 1;
    for (int i = 0; i < n; ++i) {
      for (int j = 0; j < i; ++j) sign = column_of_row_[j] > column_of_row_[i] ? -sign : sign;
    }
    return {sign < 0 && pivot.mantissa != 0 ? -pivot : pivot, sign};
  }

  // The padding spreads a column over the banks of shared memory.
  Unbounded table_[kMaxOrder][kMaxOrder + 1];
  double best_score_[kMaxOrder];
  int best_column_[kMaxOrder];
  int row_scale_[kMaxOrder], column_scale_[kMaxOrder];
  int column_of_row_[kMaxOrder], row_of_column_[kMaxOrder];
  bool finite_[kMaxOrder];
};

}  // namespace fusezoo::FUSEZOO_TARGET
