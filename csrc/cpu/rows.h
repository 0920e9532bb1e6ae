// Loops over matrices of rows: parameters by column, sums along a row, and sums down the columns.
#pragma once

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fusezoo::FUSEZOO_TARGET {

// `offset + parameter` in type C, with `absent` standing in for a parameter that is not there.
template <class C>
const C* as_compute(Context& context, ConstArray parameter, int64_t width, double absent = 0,
                    double offset = 0) {
  constexpr DType kDType = sizeof(C) == 4 ? DType::kFloat32 : DType::kFloat64;
  if (parameter.data && parameter.dtype == kDType && offset == 0) {
    return static_cast<const C*>(parameter.data);
  }
  C* converted = static_cast<C*>(context.scratch(width * sizeof(C)));
  if (!parameter.data) {
    for (int64_t i = 0; i < width; ++i) converted[i] = absent;
    return converted;
  }
  dispatch_float(parameter.dtype, [&](auto type) {
    using T = decltype(type);
    using Loaded = ComputeType<T>;
    for_each_vector<Loaded>(width, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      const auto values = load<Loaded>(static_cast<const T*>(parameter.data) + i, lanes);
      const auto wide = __builtin_convertvector(values, Vec<C, kLanes<Loaded>>) + C(offset);
      __builtin_memcpy(converted + i, &wide, lesser(kLanes<Loaded>, width - i) * sizeof(C));
    });
  });
  return converted;
}

// Calls body(offset, count, bias) on runs of elements that cover a matrix, for elementwise ops.
// Without a bias the runs ignore the rows, so that narrow ones cost nothing.
template <class C, class Body>
void parallel_runs(Context& context, int64_t rows, int64_t width, ConstArray bias,
                   const Body& body) {
  if (bias.data) {
    const C* values = as_compute<C>(context, bias, width);
    parallel_rows(rows, width, [&](int64_t row) { body(row * width, width, values); });
    return;
  }
  constexpr int64_t kRun = 1024;
  alignas(64) static const C kZeros[kRun] = {};
  const int64_t total = rows * width;
  parallel_rows(ceil_div(total, kRun), kRun,
                [&](int64_t run) { body(run * kRun, lesser(kRun, total - run * kRun), kZeros); });
}

// Ops that make several passes over a row make each over a few narrow rows before the next, so
// that the latency of one row's reduction hides behind the others.
constexpr int kMostGroupRows = 8;
FUSEZOO_INLINE int64_t group_rows(int64_t width) {
  return greater(1, lesser(kMostGroupRows, 1024 / greater(width, 1)));
}

// Adds up kSums sums along a row: body(index, lanes, accumulators) adds one vector's terms. Short
// blocks are summed in C and their sums in double, so the error does not grow with the width.
template <class C, int kSums, class Body>
FUSEZOO_INLINE void sum_row(int64_t width, double (&sums)[kSums], const Body& body) {
  constexpr int64_t kStep = kLanes<C>, kBlock = 128 * kStep;
  for (double& sum : sums) sum = 0;
  for (int64_t i = 0; i < width;) {
    const int64_t end = lesser(i + kBlock, width);
    Vec<C> even[kSums] = {}, odd[kSums] = {};
    for (; i + 2 * kStep <= end; i += 2 * kStep) {
      body(i, AllLanes{}, even);
      body(i + kStep, AllLanes{}, odd);
    }
    if (i + kStep <= end) {
      body(i, AllLanes{}, even);
      i += kStep;
    }
    if (i < end) body(i, FirstLanes{static_cast<int>(end - i)}, odd);
    i = end;
#pragma GCC unroll 4
    for (int k = 0; k < kSums; ++k) sums[k] += sum_lanes(even[k] + odd[k]);
  }
}

// One thread's running column sums. Each is padded, so a whole vector fits at any column.
template <class C>
struct ColumnSums {
  template <class Lanes>
  FUSEZOO_INLINE void add(int sum, int64_t column, Vec<C> terms, Lanes lanes) const {
    C* slot = data + sum * stride + column;
    store(slot, load<C>(slot) + only(lanes, terms));
  }
  FUSEZOO_INLINE void add_one(int sum, int64_t column, double term) const {
    data[sum * stride + column] += term;
  }

  C* data;
  int64_t stride;
};

// Moves `count` running sums into their totals, unless `only_finite` is set and one is not.
template <class C>
bool drain(C* running, double* totals, int64_t count, bool first, bool only_finite) {
  Vec<C> poison{};
  if (only_finite) {
    for (int64_t i = 0; i < count; i += kLanes<C>) poison += load<C>(running + i) * 0;
  }
  const bool accepted = all_finite(poison);
  for (int64_t i = 0; i < count; i += kLanes<double>) {
    const Vec<double> before = first ? Vec<double>{} : load<double>(totals + i);
    store(totals + i, accepted ? before + load<double>(running + i) : before);
    store(running + i, Vec<double>{});
  }
  return accepted;
}

// Calls body(first_row, end_row, sums) on blocks of rows, in parallel, and writes the column totals
// to `outputs`. The parts are cut by shape alone, so the bits do not depend on the thread count. A
// row may be visited twice.
template <class C, int kSums, class Body>
void sum_columns(Context& context, int64_t rows, int64_t width, const Array (&outputs)[kSums],
                 const Body& body) {
  constexpr int64_t kBlockRows = 64, kMostParts = 64;
  if (width == 0) return;
  const int64_t least_rows =
      greater(greater(lesser(kBlockRows, rows / 4), lesser(4 * kBlockRows, rows / 16)),
              ceil_div(kGrainElements, width));
  const int64_t part_rows = greater(greater(least_rows, 8), ceil_div(rows, kMostParts));
  const int64_t parts = ceil_div(rows, part_rows);
  // The extra cache line keeps the sums of a power-of-two width out of one cache set.
  const int64_t stride = round_up(width, 16) + 16, size = kSums * stride;
  auto* totals = static_cast<double*>(context.scratch(parts * size * (sizeof(double) + sizeof(C))));
  C* running_sums = reinterpret_cast<C*>(totals + parts * size);

  parallel_for(parts, 1, [&](int64_t first_part, int64_t end_part) {
    const ColumnSums<C> running{running_sums + first_part * size, stride};
    __builtin_memset(running.data, 0, size * sizeof(C));
    for (int64_t part = first_part; part < end_part; ++part) {
      const int64_t begin = part * part_rows, end = lesser(begin + part_rows, rows);
      int64_t block = kBlockRows;
      for (int64_t row = begin; row < end;) {
        const int64_t stop = lesser(row + block, end);
        body(row, stop, running);
        // A block may overflow where the total does not: then go row by row, straight into double.
        if (drain(running.data, totals + part * size, size, row == begin, block > 1)) {
          row = stop;
        } else {
          block = 1;
        }
      }
    }
  });

  constexpr int64_t kColumns = 256;
  parallel_rows(ceil_div(width, kColumns), kColumns * parts * kSums, [&](int64_t group) {
    const int64_t first = group * kColumns, count = lesser(kColumns, width - first);
    for (int k = 0; k < kSums; ++k) {
      if (!outputs[k].data) continue;
      double sums[kColumns] = {};
      for (int64_t part = 0; part < parts; ++part) {
        const double* terms = totals + part * size + k * stride + first;
        for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
      }
      dispatch_float(outputs[k].dtype, [&](auto type) {
        using T = decltype(type);
        using Narrow = ComputeType<T>;
        Narrow rounded[kColumns];
        for (int64_t i = 0; i < kColumns; ++i) rounded[i] = sums[i];
        for_each_vector<Narrow>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
          store(static_cast<T*>(outputs[k].data) + first + i, load<Narrow>(rounded + i), lanes);
        });
      });
    }
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
