#include "cuda/reduce.cuh"
#include "multi_tensor/kernel.h"
#include "multi_tensor/square_sum.h"
#include "multi_tensor/tables.cuh"

namespace fusezoo::cuda {
namespace {

constexpr int kNormPacks = 4;

template <class T>
__global__ void __launch_bounds__(kChunkThreads)
    square_sum_kernel(const Table<Gradient> table, SquareSum* partials) {
  using C = ComputeType<T>;
  const int owner = table.owner_of_this_block();
  const T* const grad = static_cast<const T*>(table.entries[owner].values.data);
  Pack<T> values[kNormPacks];
  with_chunk<T, kNormPacks>(blockIdx.x - table.first_block[owner], table.entries[owner].count,
                            all_aligned(grad), [&](auto chunk) {
#pragma unroll
                              for (int pack = 0; pack < kNormPacks; ++pack)
                                values[pack] = chunk.load(grad, pack);
                            });

  // The whole block rescales together or not at all, since every thread gets the same sum.
  const SquareSum sum = square_sum<C>([&](C scale) {
    C own = 0;
#pragma unroll
    for (int pack = 0; pack < kNormPacks; ++pack) {
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        const C value = convert<C>(values[pack][i]) * scale;
        own += value * value;
      }
    }
    return block_reduce<kChunkThreads>(own, Sum{});
  });
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

constexpr int kRootThreads = 1024;

__global__ void __launch_bounds__(kRootThreads)
    root_kernel(const SquareSum* partials, int64_t count, double* norm) {
  SquareSum sum{};
#pragma unroll 4
  for (int64_t index = threadIdx.x; index < count; index += kRootThreads) sum += partials[index];
  sum = block_reduce<kRootThreads>(sum, Sum{});
  if (threadIdx.x == 0) *norm = sum.root();
}

constexpr DType kFloatDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                  DType::kFloat64};

}  // namespace

void gradient_norm(Context& context, const GradientNormArgs& args) {
  int64_t total_blocks = 0;
  for (int64_t index = 0; index < args.gradient_count; ++index) {
    dispatch_float(args.gradients[index].values.dtype, [&](auto type) {
      total_blocks += ceil_div(args.gradients[index].count, kChunkSize<decltype(type), kNormPacks>);
    });
  }
  auto* const partials = static_cast<SquareSum*>(context.scratch(total_blocks * sizeof(SquareSum)));

  SquareSum* next = partials;
  for (const DType dtype : kFloatDTypes) {
    const auto entry_at = [&](int64_t index) {
      return args.gradients[index].values.dtype == dtype ? &args.gradients[index] : nullptr;
    };
    dispatch_float(dtype, [&](auto type) {
      using T = decltype(type);
      const auto kernel = square_sum_kernel<T>;
      for_each_table<Gradient>(args.gradient_count, kChunkSize<T, kNormPacks>, entry_at,
                               [&](const Table<Gradient>& table, int64_t blocks) {
                                 launch(context, kernel, blocks, kChunkThreads, 0, table, next);
                                 next += blocks;
                               });
    });
  }
  launch(context, root_kernel, 1, kRootThreads, 0, partials, total_blocks, args.norm);
}

}  // namespace fusezoo::cuda
