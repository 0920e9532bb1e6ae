// Each launch carries a table of tensors as its argument: nothing is copied to the device first, so
// a step can be captured in a graph. A block finds its tensor in the table and takes one chunk of
// it.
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

// The elements of one chunk that this thread takes: kPacks packs of kPack, a block's width apart
// so that a warp's accesses are contiguous. Unaligned data and a last part-pack move singly.
template <int kPack, int kPacks>
struct Share {
  static constexpr int kChunk = kThreads * kPack * kPacks;

  __device__ Share(uint32_t chunk, int64_t count, bool aligned)
      : start(int64_t{chunk} * kChunk),
        size(static_cast<int>(lesser(count - start, kChunk))),
        aligned(aligned) {}

  __device__ int position(int pack) const { return (pack * kThreads + threadIdx.x) * kPack; }
  __device__ bool is_whole(int pack) const { return aligned && position(pack) + kPack <= size; }

  template <class T>
  __device__ Pack<T, kPack> load(const T* tensor, int pack) const {
    const T* source = tensor + start + position(pack);
    return is_whole(pack) ? load_pack<kPack>(source)
                          : load_elements<kPack>(source, size - position(pack));
  }

  template <class T, class C>
  __device__ void store(T* tensor, int pack, Pack<C, kPack> values) const {
    T* target = tensor + start + position(pack);
    is_whole(pack) ? store_pack(target, convert<T>(values))
                   : store_elements(target, convert<T>(values), size - position(pack));
  }

  int64_t start;
  int size;
  bool aligned;
};

// 2,048 elements a block (1,024 of float64) put 490 blocks on a model of a million.
template <class P>
constexpr int kUpdatePacks = sizeof(P) == 2 ? 1 : 2;
template <class P>
using UpdateShare = Share<kPackSize<P>, kUpdatePacks<P>>;

template <class P, class G, class V>
__global__ void __launch_bounds__(kThreads)
    momentum_kernel(const Table<MomentumTensor> table, const MomentumRule rule) {
  using C = ComputeType<P>;
  using Values = Pack<C, kPackSize<P>>;
  constexpr int kPacks = kUpdatePacks<P>;
  if (is_skipped(rule)) return;

  const int owner = table.owner_of_this_block();
  const MomentumTensor tensor = table.entries[owner];
  P* const param = static_cast<P*>(tensor.param);
  const G* const grad = static_cast<const G*>(tensor.grad);
  V* const velocity = static_cast<V*>(tensor.velocity);
  float* const master = sizeof(P) == 2 ? tensor.master : nullptr;
  const UpdateShare<P> share(blockIdx.x - table.first_block[owner], tensor.count,
                             all_aligned(param, grad, velocity, master));

  // Every load is issued before the first store, which the compiler could not move them past.
  Values weights[kPacks], grads[kPacks], moving[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    grads[pack] = convert<C>(share.load(grad, pack));
    if (velocity) moving[pack] = convert<C>(share.load(velocity, pack));
    if (!master || rule.follow_params) weights[pack] = convert<C>(share.load(param, pack));
    if (master) {
      const Values precise = convert<C>(share.load(master, pack));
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
    if (velocity) share.store(velocity, pack, moving[pack]);
    if (master) share.store(master, pack, weights[pack]);
    share.store(param, pack, weights[pack]);
  }
}

constexpr int kNormPacks = 4;
template <class T>
using NormShare = Share<kPackSize<T>, kNormPacks>;

struct AddSquares {
  __device__ SquareSum operator()(SquareSum a, SquareSum b) const {
    a += b;
    return a;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    square_sum_kernel(const Table<Gradient> table, SquareSum* partials) {
  using C = ComputeType<T>;
  const int owner = table.owner_of_this_block();
  const T* const grad = static_cast<const T*>(table.entries[owner].values.data);
  const NormShare<T> share(blockIdx.x - table.first_block[owner], table.entries[owner].count,
                           all_aligned(grad));
  Pack<T> values[kNormPacks];
#pragma unroll
  for (int pack = 0; pack < kNormPacks; ++pack) values[pack] = share.load(grad, pack);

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
  sum = block_reduce<kRootThreads>(sum, AddSquares{});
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
      for_each_table<MomentumTensor>(args.slot_count, UpdateShare<P>::kChunk, entry_at,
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
      total_blocks += ceil_div(args.gradients[index].count, NormShare<decltype(type)>::kChunk);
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
      for_each_table<Gradient>(args.gradient_count, NormShare<T>::kChunk, entry_at,
                               [&](const Table<Gradient>& table, int64_t blocks) {
                                 launch(context, kernel, blocks, kThreads, 0, table, next);
                                 next += blocks;
                               });
    });
  }
  launch(context, root_kernel, 1, kRootThreads, 0, partials, total_blocks, args.norm);
}

}  // namespace fusezoo::cuda
