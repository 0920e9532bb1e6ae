// What the CPU's eliminations share.
#pragma once

#include "cpu/memory.h"
#include "det/kernel.h"

namespace fusezoo::FUSEZOO_TARGET {

// Too large for the stack of every platform's worker threads.
template <class T>
struct HeapArray {
  explicit HeapArray(int64_t count) : data(new T[count]) {}
  HeapArray(const HeapArray&) = delete;
  ~HeapArray() { delete[] data; }
  T* const data;
};

// Covers [begin, end) with calls of body(start, size), where size is a compile-time constant.
template <int kSize, class Body>
FUSEZOO_INLINE void for_each_block(int begin, int end, const Body& body) {
  for (; begin + kSize <= end; begin += kSize) body(begin, std::integral_constant<int, kSize>{});
  if constexpr (kSize > 1) for_each_block<kSize / 2>(begin, end, body);
}

template <class T>
FUSEZOO_INLINE void swap_values(T& a, T& b) {
  const T old_a = a;
  a = b;
  b = old_a;
}

// One square matrix whose rows are whole vectors, and the order that its columns have come to.
template <class T>
class Table {
 public:
  // An odd count of vectors spreads a column over the sets of the cache.
  explicit Table(int n)
      : n(n), vectors(ceil_div(n, kLanes<T>)), memory_(n * (vectors | 1)), columns_(n) {}

  FUSEZOO_INLINE Vec<T>* row(int i) const { return memory_.data + i * (vectors | 1); }
  FUSEZOO_INLINE T& at(int i, int j) const { return reinterpret_cast<T*>(row(i))[j]; }
  FUSEZOO_INLINE int origin_of_column(int j) const { return columns_.data[j]; }

  void start() const {
    for (int i = 0; i < n; ++i) row(i)[vectors - 1] = Vec<T>{}, columns_.data[i] = i;
  }

  // In the rows from `first_row` on.
  FUSEZOO_INLINE void swap_columns(int a, int b, int first_row) const {
    for (int i = first_row; i < n; ++i) swap_values(at(i, a), at(i, b));
    swap_values(columns_.data[a], columns_.data[b]);
  }

  // The largest magnitudes of row i from column k on, lane by lane. NaN is passed over.
  FUSEZOO_INLINE Vec<T> largest_in_lanes(int i, int k) const {
    Vec<T> best{};
    auto wanted = lane_numbers<T>() >= k % kLanes<T>;
    for (int v = k / kLanes<T>; v < vectors; ++v, wanted = ~Mask<T>{}) {
      const Vec<T> size = (Vec<T>)((Mask<T>)magnitude(row(i)[v]) & wanted);
      best = size > best ? size : best;
    }
    return best;
  }

  // The first column from k on where row i has this magnitude, or else k.
  FUSEZOO_INLINE int find(int i, int k, T size) const {
    for (int v = k / kLanes<T>; v < vectors; ++v) {
      if (!any(magnitude(row(i)[v]) == size)) continue;
      for (int j = greater(k, v * kLanes<T>); j < lesser(n, (v + 1) * kLanes<T>); ++j) {
        if (at(i, j) == size || at(i, j) == -size) return j;
      }
    }
    return k;
  }

  const int n, vectors;

 private:
  const HeapArray<Vec<T>> memory_;
  const HeapArray<int> columns_;
};

template <class V>
FUSEZOO_INLINE LaneOf<V> largest_lane(V values) {
  LaneOf<V> best = values[0];
  for (int lane = 1; lane < kLanes<LaneOf<V>>; ++lane) {
    best = values[lane] > best ? values[lane] : best;
  }
  return best;
}

// For a matrix that a fast path has given up on. cpu_rescue.cpp has them.
void rescue(const DetForwardArgs& args, int64_t index);
void rescue(const DetBackwardArgs& args, int64_t index);

// For matrices too large to have a SIMD lane each. cpu_panels.cpp has them.
void by_panels(const DetForwardArgs& args);
void by_panels(const DetBackwardArgs& args);

}  // namespace fusezoo::FUSEZOO_TARGET
