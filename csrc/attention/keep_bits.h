// The dropout mask of one block: those words of the whole mask that its rows need.
#pragma once

#include "attention/block.h"
#include "attention/workers.h"
#include "dropout/philox.h"
#include "dropout/word_ops.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// The bits of one row, from some key on.
struct RowBits {
  const uint32_t* words;
  uint64_t first;

  // Good for 25 keys or more.
  FUSEZOO_INLINE uint32_t at(int64_t key) const {
    const uint64_t bit = first + key;
    return load_raw<uint32_t>(reinterpret_cast<const char*>(words) + bit / 8, AllLanes{}) >>
           bit % 8;
  }
};

class KeepBits {
 public:
  KeepBits(const Attention& args, const Blocks& blocks, Arena& arena) : args_(args) {
    const int64_t count = args.drops ? blocks.size * (args.keys / 32 + 3) + 2 * kLanes<float> : 0;
    words_ = arena.take<uint32_t>(count);
    high_halves_ = arena.take<uint32_t>(count);
  }

  void draw(const Block& block) {
    // The words' places hold their indices at first.
    int64_t count = 0;
    const int64_t first_row = block.position();
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t start = (first_row + row) * args_.keys;
      const Range keys = block.group_keys[row / kGroupRows];
      if (keys.empty()) continue;
      const int64_t begin = (start + (keys.begin & -kLanes<float>)) / 32;
      firsts_[row] = (count - begin) * 32 + start;
      for (int64_t word = begin; word * 32 < start + keys.end; ++word, ++count) {
        words_[count] = static_cast<uint32_t>(word);
        high_halves_[count] = static_cast<uint32_t>(word >> 32);
      }
    }
    for_each_vector<float>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
      store(words_ + i,
            expand(load<uint32_t>(words_ + i, lanes), load<uint32_t>(high_halves_ + i, lanes)));
    });
  }

  FUSEZOO_INLINE RowBits of(int64_t row, int64_t tile) const {
    return {words_, static_cast<uint64_t>(firsts_[row] + tile * kTileKeys)};
  }

 private:
  __attribute__((noinline)) Words expand(Words low, Words high) const {
    return keep_word<WordOps>(low, high, args_.seed, args_.threshold);
  }

  const Attention& args_;
  uint32_t *words_, *high_halves_;
  int64_t firsts_[kBlockRows] = {};
};

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
