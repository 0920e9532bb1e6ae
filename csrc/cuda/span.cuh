// One thread's few neighbouring elements of a row, and the parameters that go with them.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace fusezoo::cuda {

// N elements that move in one access, or none. What is absent reads as zeros.
template <int N>
struct Span {
  template <class T>
  __device__ __forceinline__ Pack<T, N> read(const void* array) const {
    return array && present ? load_pack<N>(static_cast<const T*>(array) + offset) : Pack<T, N>{};
  }

  template <class T, class C>
  __device__ __forceinline__ void write(void* array, Pack<C, N> values) const {
    if (array && present) store_pack(static_cast<T*>(array) + offset, convert<T>(values));
  }

  int64_t offset;
  bool present;
};

// Calls `body` with the span length for type T: 16 bytes if the arrays are aligned and `length`
// is a whole number of those, else one element. One kernel for both would need more registers,
// and nvcc would split its wide stores.
template <class T, class Body>
void dispatch_span(bool aligned, int64_t length, const Body& body) {
  if (aligned && length % kPackSize<T> == 0) {
    return body(std::integral_constant<int, kPackSize<T>>{});
  }
  body(std::integral_constant<int, 1>{});
}

// A weight or bias for a kernel on type T. It is stored in T or in T's compute type.
template <class T>
struct Parameter {
  using C = ComputeType<T>;

  template <int N>
  __device__ __forceinline__ Pack<C, N> read(Span<N> columns) const {
    if (sizeof(T) == 2 && !wide) return convert<C>(columns.template read<T>(data));
    return columns.template read<C>(data);
  }

  const void* data;
  bool wide;
};

template <class C>
__global__ void __launch_bounds__(256) convert_parameter(ConstArray from, C* to, int64_t width) {
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (column < width) to[column] = load_as<C>(from, column);
}

// A parameter of another dtype than those two is converted first. `dtype` is that of T.
template <class T>
Parameter<T> as_parameter(Context& context, ConstArray array, DType dtype, int64_t width) {
  using C = ComputeType<T>;
  const bool wide = array.dtype == (sizeof(C) == 4 ? DType::kFloat32 : DType::kFloat64);
  if (!array.data || wide || array.dtype == dtype) return {array.data, wide};
  C* converted = static_cast<C*>(context.scratch(width * sizeof(C)));
  launch(context, convert_parameter<C>, ceil_div(width, 256), 256, 0, array, converted, width);
  return {converted, true};
}

}  // namespace fusezoo::cuda
