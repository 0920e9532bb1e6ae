// Each launch carries a table of tensors as its argument: nothing is copied to the device first, so
// a step can be captured in a graph. A block finds its tensor there and takes one chunk of it.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "merged_momentum/arithmetic.h"

namespace fusezoo::cuda {
namespace {

constexpr int kThreads = 256;

// As many entries as fit, beside a few other arguments, in the 4 KB that every driver allows.
template <class Entry>
struct Table {
  static constexpr int kCapacity = (4096 - 128) / (sizeof(Entry) + sizeof(uint32_t));
  Entry entries[kCapacity];
  uint32_t first_block[kCapacity];
  int size;

  __device__ int owner_of_this_block() const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      first_block[middle] <= blockIdx.x ? low = middle : high = middle;
    }
    return low;
  }
};

// Fills tables with the entries that `entry_at` does not give as null, and hands each table to
// start(table, blocks).
template <class Entry, class EntryAt, class Start>
void for_each_table(int64_t count, int64_t chunk, const EntryAt& entry_at, const Start& start) {
  Table<Entry> table{};
  int64_t blocks = 0;
  const auto flush = [&] {
    start(table, blocks);
    table.size = blocks = 0;
  };
  for (int64_t index = 0; index < count; ++index) {
    const Entry* entry = entry_at(index);
    if (!entry) continue;
    table.first_block[table.size] = blocks;
    table.entries[table.size++] = *entry;
    blocks += ceil_div(entry->count, chunk);
    if (table.size == table.kCapacity) flush();
  }
  if (table.size > 0) flush();
}

// One block's part of a tensor. Each thread takes packs of kPack elements, a block's width apart
// so that a warp's accesses are contiguous. Only a chunk that is whole and aligned is kWide.
template <int kPack, bool kWide>
struct Chunk {
  __device__ int position(int pack) const { return (pack * kThreads + threadIdx.x) * kPack; }

  template <class T>
  __device__ Pack<T, kPack> load(const T* tensor, int pack) const {
    const T* source = tensor + start + position(pack);
    return kWide ? load_pack<kPack>(source) : load_elements<kPack>(source, size - position(pack));
  }

  template <class T, class C>
  __device__ void store(T* tensor, int pack, Pack<C, kPack> values) const {
    T* target = tensor + start + position(pack);
    kWide ? store_pack(target, convert<T>(values))
          : store_elements(target, convert<T>(values), size - position(pack));
  }

  int64_t start;
  int size;
};

template <class T, int kPacks>
constexpr int kChunkSize = kThreads * kPackSize<T> * kPacks;

// Calls `body` with chunk `number` of `count` elements. The branch is the same for a whole block,
// and lies outside the accesses because nvcc splits a wide store that shares one with narrow ones.
template <class T, int kPacks, class Body>
__device__ __forceinline__ void with_chunk(uint32_t number, int64_t count, bool aligned,
                                           Body body) {
  constexpr int kSize = kChunkSize<T, kPacks>;
  const int64_t start = int64_t{number} * kSize;
  const int size = static_cast<int>(lesser(count - start, kSize));
  if (aligned && size == kSize) {
    body(Chunk<kPackSize<T>, true>{start, size});
  } else {
    body(Chunk<kPackSize<T>, false>{start, size});
  }
}

// 2,048 elements a block (1,024 of float64) put 490 blocks on a model of a million.
template <class P>
constexpr int kUpdatePacks = sizeof(P) == 2 ? 1 : 2;

template <class P, class G, class V, class Part>
__device__ __forceinline__ void update(const MomentumRule& rule, const MomentumTensor& tensor,
                                       Part chunk) {
  using C = ComputeType<P>;
  using Values = Pack<C, kPackSize<P>>;
  constexpr int kPacks = kUpdatePacks<P>;
  P* const param = static_cast<P*>(tensor.param);
  const G* const grad = static_cast<const G*>(tensor.grad);
  V* const velocity = static_cast<V*>(tensor.velocity);
  float* const master = sizeof(P) == 2 ? tensor.master : nullptr;

  // Every load is issued before the first store, which the compiler could not move them past.
  Values weights[kPacks], grads[kPacks], moving[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    grads[pack] = convert<C>(chunk.load(grad, pack));
    if (velocity) moving[pack] = convert<C>(chunk.load(velocity, pack));
    if (!master || rule.follow_params) weights[pack] = convert<C>(chunk.load(param, pack));
    if (master) {
      const Values precise = convert<C>(chunk.load(master, pack));
#pragma unroll
      for (int i = 0; i < kPackSize<P>; ++i) {
        if (!rule.follow_params || convert<C>(convert<P>(precise[i])) == weights[pack][i]) {
          weights[pack][i] = precise[i];
        }
      }
    }
  }

  // Double division is slow on most GPUs, so one thread does it, while the loads are in flight.
  __shared__ C factor;
  if (threadIdx.x == 0) factor = grad_factor<C>(rule);
  __syncthreads();

  const Step<C> step(rule, tensor, factor);
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
    for (int i = 0; i < kPackSize<P>; ++i) {
      step.apply(weights[pack][i], moving[pack][i], grads[pack][i]);
    }
    if (velocity) chunk.store(velocity, pack, moving[pack]);
    if (master) chunk.store(master, pack, weights[pack]);
    chunk.store(param, pack, weights[pack]);
  }
}

template <class P, class G, class V>
__global__ void __launch_bounds__(kThreads)
    momentum_kernel(const Table<MomentumTensor> table, const MomentumRule rule) {
  if (is_skipped(rule)) return;
  const int owner = table.owner_of_this_block();
  const MomentumTensor tensor = table.entries[owner];
  const bool aligned = all_aligned(tensor.param, tensor.grad, tensor.velocity, tensor.master);
  with_chunk<P, kUpdatePacks<P>>(blockIdx.x - table.first_block[owner], tensor.count, aligned,
                                 [&](auto chunk) { update<P, G, V>(rule, tensor, chunk); });
}

constexpr int kNormPacks = 4;

template <class T>
__global__ void __launch_bounds__(kThreads)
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
    return block_reduce<kThreads>(own, Sum{});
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

int key_of(MomentumDTypes dtypes) {
  return int(dtypes.param) * 4 + (dtypes.grad != dtypes.param) * 2 +
         (dtypes.velocity != dtypes.param);
}

}  // namespace

void merged_momentum(Context& context, const MomentumArgs& args) {
  uint32_t launched = 0;  // a bit for each combination of dtypes
  for (int64_t first = 0; first < args.slot_count; ++first) {
    const int key = key_of(args.slots[first].dtypes);
    if (launched >> key & 1) continue;
    launched |= 1u << key;
    const auto entry_at = [&](int64_t index) {
      return key_of(args.slots[index].dtypes) == key ? &args.slots[index].tensor : nullptr;
    };
    dispatch_momentum(args.slots[first].dtypes, [&](auto param, auto grad, auto velocity) {
      using P = decltype(param);
      const auto kernel = momentum_kernel<P, decltype(grad), decltype(velocity)>;
      for_each_table<MomentumTensor>(args.slot_count, kChunkSize<P, kUpdatePacks<P>>, entry_at,
                                     [&](const Table<MomentumTensor>& table, int64_t blocks) {
                                       launch(context, kernel, blocks, kThreads, 0, table,
                                              args.rule);
                                     });
    });
  }
}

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
                                 launch(context, kernel, blocks, kThreads, 0, table, next);
                                 next += blocks;
                               });
    });
  }
  launch(context, root_kernel, 1, kRootThreads, 0, partials, total_blocks, args.norm);
}

}  // namespace fusezoo::cuda
