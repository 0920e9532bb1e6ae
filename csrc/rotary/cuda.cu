#include "cuda/launch.cuh"
#include "cuda/scalar.cuh"
#include "cuda/span.cuh"
#include "rotary/kernel.h"

namespace fusezoo::cuda {
namespace {

constexpr int kRotaryThreads = 256;

// `whole` is the same for every thread: all spans are then complete, and start on a boundary.
template <int N, class T>
__device__ __forceinline__ Packed<T, N> read(const T* source, int64_t count, bool whole) {
  using Word = typename Packed<T, N>::Word;
  if (whole) return {load_pack<Packed<T, N>::kWords>(reinterpret_cast<const Word*>(source))};
  const Pack<T, N> elements = load_elements<N>(source, count);
  Packed<T, N> packed;
  memcpy(&packed, &elements, sizeof(packed));
  return packed;
}

template <int N, class T>
__device__ __forceinline__ void write(T* target, Packed<T, N> packed, int64_t count, bool whole) {
  using Word = typename Packed<T, N>::Word;
  if (whole) return store_pack(reinterpret_cast<Word*>(target), packed.words);
  Pack<T, N> elements;
  memcpy(&elements, &packed, sizeof(packed));
  store_elements(target, elements, count);
}

// Turns `count` pairs, at most N. They fill two spans: one in each half, or two neighbours.
template <class T, class Table, bool kInterleaved, bool kWhole, int N>
__device__ __forceinline__ void turn(const Rotary& args, int count, const T* input,
                                     const Table* cos, const Table* sin, T* output) {
  using C = ComputeType<T>;
  const int64_t starts[] = {0, kInterleaved ? N : args.pairs};
  const int counts[] = {kInterleaved ? 2 * count : count, kInterleaved ? 2 * count - N : count};
  const Packed<T, N> spans[] = {read<N>(input + starts[0], counts[0], kWhole),
                                read<N>(input + starts[1], counts[1], kWhole)};
  const C sign = args.transposed ? -1 : 1;
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    // In the transpose, a feature meets the sine of its partner.
    const int other = kInterleaved ? k : 1 - k;
    const int64_t cos_at = args.per_feature ? starts[k] : 0;
    const int64_t sin_at = args.per_feature && args.transposed ? starts[other] : cos_at;
    const int columns = args.per_feature ? counts[k] : count;
    const Pack<C, N> cosines = read<N>(cos + cos_at, columns, kWhole).values();
    const Pack<C, N> sines = read<N>(sin + sin_at, columns, kWhole).values();
    const Pack<C, N> own = spans[k].opaque().values();
    const Pack<C, N> partners = spans[other].opaque().values();
    Pack<C, N> turned;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      C c = cosines[i], s = sines[i];
      if constexpr (kInterleaved) {
        if (args.transposed) s = sines[i ^ 1];
        if (!args.per_feature) c = cosines[(k * N + i) / 2], s = sines[(k * N + i) / 2];
      }
      const bool is_first = kInterleaved ? i % 2 == 0 : k == 0;
      const C partner = partners[kInterleaved ? i ^ 1 : i];
      turned[i] = mul_add(partner, s * (is_first ? -sign : sign), rounded_product(own[i], c));
    }
    write(output + starts[k], Packed<T, N>::rounded(turned), counts[k], kWhole);
  }
}

// One thread's share of a row. The pointers move, so that no offset needs a register.
template <class T, class Table, bool kInterleaved, bool kWhole, int N>
__device__ __forceinline__ void turn_row(const Rotary& args, const T* input, const Table* cos,
                                         const Table* sin, T* output) {
#pragma unroll 1
  for (int64_t i = 2 * args.pairs + threadIdx.x * N; i < args.width; i += blockDim.x * N) {
    const int64_t count = args.width - i;
    write(output + i, read<N>(input + i, count, kWhole), count, kWhole);
  }
  const int spread = kInterleaved ? 2 : 1, table_spread = args.per_feature ? spread : 1;
  int64_t left = args.pairs;
#pragma unroll 1
  for (int step = threadIdx.x * N; (left -= step) > 0; step = blockDim.x * N) {
    input += step * spread, output += step * spread;
    cos += step * table_spread, sin += step * table_spread;
    turn<T, Table, kInterleaved, kWhole, N>(args, lesser(N, left), input, cos, sin, output);
  }
}

// The threads along x share a row.
template <class T, class Table, bool kInterleaved>
__global__ void __launch_bounds__(kRotaryThreads, sizeof(T) == 8 ? 2 : 4)
    turn_rows(Rotary args, int64_t rows, bool whole) {
  constexpr int N = kSpanLength<T>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  const T* input = static_cast<const T*>(args.input.data);
  const Table *cos = static_cast<const Table*>(args.cos.data),
              *sin = static_cast<const Table*>(args.sin.data);
  T* output = static_cast<T*>(args.output.data) + row * args.width;
  int64_t rest = row;
#pragma unroll
  for (int dim = 0; dim < kRotaryDims; ++dim) {
    // A 64-bit division takes several times as long.
    const int64_t size = args.sizes[dim];
    const int64_t above = rest < size  ? 0
                          : rows >> 32 ? rest / size
                                       : uint32_t(rest) / uint32_t(size);
    const int64_t index = rest - above * size;
    input += index * args.input.steps[dim];
    cos += index * args.cos.steps[dim], sin += index * args.sin.steps[dim];
    rest = above;
  }
  if (whole) return turn_row<T, Table, kInterleaved, true, N>(args, input, cos, sin, output);
  turn_row<T, Table, kInterleaved, false, 2>(args, input, cos, sin, output);
}

}  // namespace

void rotary(Context& context, const Rotary& args) {
  int64_t rows = args.width > 0, lengths = args.width | args.pairs;
  for (int dim = 0; dim < kRotaryDims; ++dim) {
    rows *= args.sizes[dim];
    lengths |= args.input.steps[dim] | args.cos.steps[dim] | args.sin.steps[dim];
  }
  dispatch_residual(args.input.dtype, args.cos.dtype, [&](auto type, auto table) {
    using T = decltype(type);
    using Table = decltype(table);
    constexpr int N = kSpanLength<T>;
    const bool whole =
        lengths % N == 0 && all_aligned(args.input.data, args.cos.data, args.sin.data);
    int lanes = 1;
    while (lanes < 32 && lanes * (whole ? N : 2) < args.pairs) lanes *= 2;
    const int block_rows = kRotaryThreads / lanes;
    launch(context, args.interleaved ? turn_rows<T, Table, true> : turn_rows<T, Table, false>,
           ceil_div(rows, block_rows), {lanes, block_rows}, 0, args, rows, whole);
  });
}

}  // namespace fusezoo::cuda
