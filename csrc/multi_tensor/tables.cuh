// Each launch carries a table of tensors as its argument: nothing is copied to the device first, so
// a step can be captured in a graph. A block finds its tensor there and takes one chunk of it.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/vector.cuh"

namespace fusezoo::cuda {

constexpr int kChunkThreads = 256;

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
  __device__ int position(int pack) const { return (pack * kChunkThreads + threadIdx.x) * kPack; }

  template <class T>
  __device__ Pack<T, kPack> load(const T* tensor, int pack) const {
    const T* source = tensor + start + position(pack);
    return kWide ? load_pack<kPack>(source) : load_elements<kPack>(source, size - position(pack));
  }

  int64_t start;
  int size;
};

template <class T, int kPacks>
constexpr int kChunkSize = kChunkThreads * kPackSize<T> * kPacks;

// Calls `body` with chunk `number` of `count` elements. The branch is the same for a whole block.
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

}  // namespace fusezoo::cuda
