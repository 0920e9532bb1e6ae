// Weights and biases, in a form that a kernel can read a span at a time.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/span.cuh"

namespace fusezoo::cuda {

// For a kernel on type T. It is stored in T or in T's compute type.
template <class T>
struct Parameter {
  using C = ComputeType<T>;

  template <int N>
  __device__ __forceinline__ Pack<C, N> read(Span<N> columns) const {
    if (sizeof(T) == 2 && !wide) return columns.template read<T>({{data}}).values();
    return columns.template read<C>({{data}}).values();
  }

  const void* data;
  bool wide;
};

template <class C>
__global__ void __launch_bounds__(256)
    convert_parameter(ConstArray from, int64_t width, C* to, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) to[index] = load_as<C>(from, index % width);
}

// Any other parameter is converted first. Where rows are no whole number of spans, it is repeated
// for a period of rows, so that it lines up with each. `dtype` is that of T.
template <class T, int N>
Parameter<T> as_parameter(Context& context, ConstArray array, DType dtype, int64_t rows,
                          int64_t width) {
  using C = ComputeType<T>;
  const bool wide = array.dtype == (sizeof(C) == 4 ? DType::kFloat32 : DType::kFloat64);
  const bool ready = (wide || array.dtype == dtype) && all_aligned(array.data) && width % N == 0;
  if (!array.data || ready) return {array.data, wide};
  const int64_t count = round_up(lesser(row_period<N>(width), rows) * width, N);
  C* converted = static_cast<C*>(context.scratch(count * sizeof(C)));
  launch(context, convert_parameter<C>, ceil_div(count, 256), 256, 0, array, width, converted,
         count);
  return {converted, true};
}

}  // namespace fusezoo::cuda
