// Moves a group of matrices between memory and vectors that hold one matrix in each lane.
#pragma once

#include <utility>

#include "cpu/memory.h"

namespace fusezoo::FUSEZOO_TARGET {

// Alternates the lanes of `a` and `b`, from lane kFrom on.
template <int kFrom, class V, int... kLane>
FUSEZOO_INLINE V interleave(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, Mask<LaneOf<V> >{(kFrom + kLane / 2 + kLane % 2 * kCount)...});
#endif
}

template <class V, int kCount>
FUSEZOO_INLINE void transpose(V (&rows)[kCount]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kCount>{};
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    V mixed[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kCount / 2], kEachLane);
      mixed[2 * i + 1] = interleave<kCount / 2>(rows[i], rows[i + kCount / 2], kEachLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) rows[i] = mixed[i];
  }
}

// The matrices of one group. Spare lanes repeat the last one, on the way in and on the way out.
template <class T>
class Group {
 public:
  FUSEZOO_INLINE Group(int64_t number, int64_t total, int n)
      : first(number * kLanes<T>), count(lesser(total - first, kLanes<T>)), size_(n * n) {}

  FUSEZOO_INLINE int64_t index(int lane) const { return first + lesser(lane, count - 1); }

  // For arrays with one value a matrix.
  FUSEZOO_INLINE Vec<T> read_each(ConstArray array) const {
    const T* source = static_cast<const T*>(array.data) + first;
    if (count == kLanes<T>) return load<T>(source);
    const Vec<T> values = load<T>(source, FirstLanes{count});
    return lane_numbers<T>() < count ? values : splat(source[count - 1]);
  }
  FUSEZOO_INLINE void write_each(Array array, Vec<T> values) const {
    T* target = static_cast<T*>(array.data) + first;
    count == kLanes<T> ? store(target, values) : store(target, values, FirstLanes{count});
  }

  // Reads `length` elements of each matrix. `source` points into the first matrix of the array.
  FUSEZOO_INLINE void gather(const T* source, int length, Vec<T>* target) const {
    for_each_block(length, [&](int at, int width, auto lanes) FUSEZOO_LAMBDA {
      Vec<T> block[kLanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) block[i] = load<T>(source + index(i) * size_ + at, lanes);
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        if (i < width) target[at + i] = block[i];
      }
    });
  }

  FUSEZOO_INLINE void scatter(const Vec<T>* source, int length, T* target) const {
    for_each_block(length, [&](int at, int width, auto lanes) FUSEZOO_LAMBDA {
      Vec<T> block[kLanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) block[i] = i < width ? source[at + i] : Vec<T>{};
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) store(target + index(i) * size_ + at, block[i], lanes);
    });
  }

  const int64_t first;
  const int count;

 private:
  // The last block overlaps the one before, since whole vectors are the cheapest to move.
  template <class Body>
  static FUSEZOO_INLINE void for_each_block(int length, const Body& body) {
    if (length < kLanes<T>) return body(0, length, FirstLanes{length});
    for (int at = 0; at < length; at += kLanes<T>) {
      body(lesser(at, length - kLanes<T>), kLanes<T>, AllLanes{});
    }
  }

  const int size_;
};

}  // namespace fusezoo::FUSEZOO_TARGET
