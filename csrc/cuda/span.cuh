// One thread's few neighbouring elements of a row, which move in one aligned access.
#pragma once

#include "cuda/vector.cuh"

namespace fusezoo::cuda {

// The span length that makes 16 bytes of the widest of these types.
template <class... T>
constexpr int kSpanLength = ((sizeof(T) == 8) || ...)   ? 2
                            : ((sizeof(T) == 4) || ...) ? 4
                                                        : 8;

// N elements as they lie in memory. In a Pack, each 16-bit one would take a register of its own.
template <class T, int N>
struct Packed {
  using C = ComputeType<T>;
  static constexpr bool kPairs = sizeof(T) == 2 && N > 1;
  static constexpr int kWords = kPairs ? N / 2 : N;
  using Word = std::conditional_t<kPairs, uint32_t, T>;

  static __device__ __forceinline__ Packed rounded(Pack<C, N> values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPairs) {
        packed.words[i] = convert_pair<T>(values[2 * i], values[2 * i + 1]);
      } else {
        packed.words[i] = convert<T>(values[i]);
      }
    }
    return packed;
  }

  __device__ __forceinline__ Pack<C, N> values() const {
    Pack<C, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (!kPairs) {
        values[i] = convert<C>(words[i]);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        values[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      } else {
        values[i] = convert<C>(T{uint16_t(words[i / 2] >> i % 2 * 16)});
      }
    }
    return values;
  }

  // The same, but nvcc cannot tell. It converts again, and does not keep the floats in registers.
  __device__ __forceinline__ Packed opaque() const {
    Packed copy = *this;
#if defined(__CUDA_ARCH__)
    if constexpr (kPairs) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) asm volatile("" : "+r"(copy.words[i]));
    }
#endif
    return copy;
  }

  Pack<Word, kWords> words;
};

// A span is all there or not at all, unless it is kRagged: then it may overhang an end of its row,
// and moves element by element where it does. What is absent reads as zeros.
template <int N, bool kRagged = false>
struct Span {
  static constexpr int kLength = N;

  // The span at `offset` of a dense array, which is `column` of a `row` with `width` elements.
  template <class Index>
  __device__ __forceinline__ Span(int64_t offset, int64_t row, Index column, Index width)
      : offset(offset), row(row) {
    if constexpr (kRagged) {
      const int first = column < 0 ? -column : 0;
      const int end = column >= width ? 0 : width - column < N ? width - column : N;
      elements_ = ((1u << end) - 1) >> first << first;
    } else {
      elements_ = column < width;
    }
  }
  __device__ __forceinline__ Span(int64_t offset, bool present) : Span(offset, 0, 0, N * present) {}

  __device__ bool present() const { return elements_; }
  __device__ bool has(int i) const { return kRagged ? elements_ >> i & 1 : elements_; }

  template <class T>
  __device__ __forceinline__ Packed<T, N> read(const ConstRows& array) const {
    using Result = Packed<T, N>;
    const T* source = static_cast<const T*>(array.data) + row * array.gap + offset;
    if (whole() & (array.data != nullptr)) return {load_pack<Result::kWords>(as_words(source))};
    Result packed = {};
    if (kRagged && present() && array.data) {
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack[i] = has(i) ? source[i] : T{};
      memcpy(&packed, &pack, sizeof(pack));
    }
    return packed;
  }

  template <class T>
  __device__ __forceinline__ void write(void* array, Packed<T, N> packed) const {
    if (!array) return;
    T* target = static_cast<T*>(array) + offset;
    if (whole()) return store_pack(as_words(target), packed.words);
    if (kRagged && present()) {
      Pack<T, N> pack;
      memcpy(&pack, &packed, sizeof(pack));
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (has(i)) target[i] = pack[i];
      }
    }
  }

  template <class T>
  __device__ __forceinline__ void write(void* array, Pack<ComputeType<T>, N> values) const {
    write(array, Packed<T, N>::rounded(values));
  }

  int64_t offset, row;

 private:
  __device__ bool whole() const { return elements_ == (kRagged ? (1u << N) - 1 : 1); }

  template <class T, class Word = typename Packed<std::remove_const_t<T>, N>::Word>
  static __device__ auto* as_words(T* elements) {
    return reinterpret_cast<std::conditional_t<std::is_const_v<T>, const Word, Word>*>(elements);
  }

  std::conditional_t<kRagged, uint32_t, bool> elements_;
};

// After how many dense rows the next one starts on a span's boundary again.
template <int N>
FUSEZOO_INLINE int row_period(int64_t width) {
  return width % N == 0 ? 1 : 2 * width % N == 0 ? 2 : 4 * width % N == 0 ? 4 : 8;
}

}  // namespace fusezoo::cuda
