// Backward, from the inputs alone. A block goes over its keys twice: first for the weights and
// their gradients, which it keeps, and then, with each row's sums known, for the three products.
// The usual shortcut to those sums needs the output, which in 16 bits is too coarse.
#pragma once

#include "attention/softmax.h"
#include "attention/tiles.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// Small weights times small gradients are denormal, and x86 takes a hundred times as long on those.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { __builtin_ia32_ldmxcsr(before_ | kFlushToZero); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(before_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  const unsigned before_ = __builtin_ia32_stmxcsr();
#endif
};

// The gradients of one head's keys and values, summed over some of its blocks.
template <class C>
struct KeySums {
  KeySums(const Attention& args, Arena& arena, bool wanted = true)
      : keys(arena.matrix<C>(args.keys * wanted, args.width)),
        values(arena.matrix<C>(args.keys * wanted, args.value_width)) {}

  bool write_out(const Attention& args, int64_t head, Range rows) const {
    const auto put = [&](Matrix<C> sums, const Heads& tensor, int64_t width) {
      return write<C>(sums.from(rows.begin, 0), 1,
                      key_rows(args, tensor, head, rows.begin, rows.size(), width));
    };
    const bool finite = put(keys, args.grad_key, args.width);
    return put(values, args.grad_value, args.value_width) && finite;
  }

  Matrix<C> keys, values;
};

template <class C>
class Backward {
 public:
  Backward(const Attention& args, const Blocks& blocks, bool has_own_sums, Arena& arena)
      : own_sums(args, arena, has_own_sums),
        args_(args),
        block_size_(blocks.size),
        keys_(args, blocks, args.key, args.width, Tiles<C>::kBoth, arena),
        values_(args, blocks, args.value, args.value_width, Tiles<C>::kPanels, arena),
        softmax_(args, blocks, arena),
        queries_(arena.matrix<C>(blocks.size, args.width)),
        grad_output_(arena.matrix<C>(blocks.size, args.value_width)),
        grad_queries_(arena.matrix<C>(blocks.size, args.width)) {
    const int64_t tiles = ceil_div(args.keys, kTileKeys);
    kept_ = arena.matrix<C>(2 * tiles * blocks.size, kTileKeys);
    tile_maxima_ = arena.matrix<C>(tiles, kBlockRows);
  }

  // Tells whether the queries' gradient is finite.
  bool run(const Block& block, const KeySums<C>& sums) {
    [[maybe_unused]] const FlushDenormals flush;
    block.read_rows<C>(args_.query, args_.width, args_.scale, queries_);
    block.read_rows<C>(args_.output, args_.value_width, args_.keep_scale, grad_output_);
    softmax_.start(block);
    const Range tiles = block.tiles();
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Matrix<C> weights = kept(tile - tiles.begin, 0), grads = kept(tile - tiles.begin, 1);
      block.score(tile, queries_, keys_.of(block.head, tile).panels, args_.width, weights);
      softmax_.meet(block, tile, weights);
      block.score(tile, grad_output_, values_.of(block.head, tile).panels, args_.value_width,
                  grads);
      dispatch_bool(args_.drops, [&](auto drops) {
        softmax_.template weigh<true, drops>(block, tile, weights, grads);
      });
      __builtin_memcpy(tile_maxima_.at(tile), softmax_.maxima, block.rows * sizeof(C));
    }
    softmax_.finish(block, true);

    clear(grad_queries_, block.rows);
    if (args_.grad_scores.data && !is_rescue()) clear_grad_scores(block);
    // The last tiles are the ones still in the cache.
    for (int64_t tile = tiles.end - 1; tile >= tiles.begin; --tile) {
      const Matrix<C> weights = kept(tile - tiles.begin, 0), grads = kept(tile - tiles.begin, 1);
      dispatch_bool(args_.drops,
                    [&](auto drops) { normalise<drops>(block, tile, weights, grads); });
      const Block::Viewers viewers = block.viewers(tile);
      const int64_t first = tile * kTileKeys;
      Block::mix_transposed(viewers, weights, grad_output_, args_.value_width,
                            sums.values.from(first, 0));
      Block::mix_transposed(viewers, grads, queries_, args_.width, sums.keys.from(first, 0));
      block.mix(tile, grads, keys_.of(block.head, tile).rows, args_.width, grad_queries_);
      if (args_.grad_scores.data) write_grad_scores(block, tile, grads);
    }
    return block.write_rows<C>(grad_queries_, args_.scale, args_.grad_query, args_.width);
  }

  const KeySums<C> own_sums;

 private:
  bool is_rescue() const { return sizeof(C) == 8 && args_.query.dtype != DType::kFloat64; }

  Matrix<C> kept(int64_t slot, int which) const {
    return kept_.from((2 * slot + which) * block_size_, 0);
  }

  // Leaves the weights that met the values, and the gradient of the scores.
  template <bool kDrops>
  void normalise(const Block& block, int64_t tile, Matrix<C> weights, Matrix<C> grads) {
    alignas(64) C factors[Softmax<C>::kPaddedRows];
    for_each_vector<C>(block.rows, [&](int64_t row, auto lanes) FUSEZOO_LAMBDA {
      const Vec<C> lag =
          load<C>(tile_maxima_.at(tile, row), lanes) - load<C>(softmax_.maxima + row, lanes);
      store(factors + row, decay<C>(lag) / load<C>(softmax_.totals + row));
    });
    const Range all = Block::in_tile(block.keys, tile).rounded(kLanes<C>);
    for (int64_t row = 0; row < block.rows; ++row) {
      const Range columns = block.columns<C>(row, tile);
      C *weight_row = weights.at(row), *grad_row = grads.at(row);
      const C factor = factors[row], mean = softmax_.means[row];
      const RowBits keep = softmax_.bits.of(row, tile);
      for (int64_t at = all.begin; at < all.end; at += kLanes<C>) {
        Vec<C> weight{}, grad{};
        if (at >= columns.begin && at < columns.end) {
          weight = load<C>(weight_row + at) * factor;
          grad = weight * (load<C>(grad_row + at) - mean);
          if constexpr (kDrops) weight = where_bits(keep.at(at), weight);
        }
        store(weight_row + at, weight);
        store(grad_row + at, grad);
      }
    }
  }

  void clear_grad_scores(const Block& block) const {
    block.for_each_run(args_.grad_scores, args_.keys, [](Run run, int64_t) {
      __builtin_memset(run.start, 0, run.rows * run.width * sizeof(C));
    });
  }

  void write_grad_scores(const Block& block, int64_t tile, Matrix<C> grads) const {
    const Range keys = Block::in_tile(block.keys, tile);
    Heads shifted = args_.grad_scores;
    shifted.data += (tile * kTileKeys + keys.begin) * shifted.column;
    block.write_rows<C>(grads.from(0, keys.begin), 1, shifted, keys.size());
  }

  const Attention& args_;
  const int64_t block_size_;
  Tiles<C> keys_, values_;
  Softmax<C> softmax_;
  Matrix<C> queries_, grad_output_, grad_queries_, kept_, tile_maxima_;
};

// Where heads are few, threads share one, each with sums of its own. The cut follows the shape.
int64_t parts_of_a_head(int64_t heads, const Blocks& blocks) {
  constexpr int64_t kEnoughTasks = 8, kLeastRows = 256;
  int64_t parts = 1;
  while (heads * parts < kEnoughTasks && blocks.rows >= 2 * parts * kLeastRows) parts *= 2;
  return parts;
}

template <class C>
void add_rows(Matrix<C> total, Matrix<C> part, Range rows) {
  for (int64_t i = rows.begin * total.stride; i < rows.end * total.stride; i += kLanes<C>) {
    store(total.data + i, load<C>(total.data + i) + load<C>(part.data + i));
  }
}

template <class C>
void run_backward(Context& context, const Attention& args, const Spans& spans, Failures& failures,
                  bool rescues) {
  const Blocks blocks(args);
  const int64_t heads = args.batches * args.key_heads, parts = parts_of_a_head(heads, blocks);
  Arena yardstick;
  KeySums<C>(args, yardstick, true);
  const int64_t bytes = yardstick.measured();
  char* shared = parts > 1 ? static_cast<char*>(context.scratch(heads * parts * bytes)) : nullptr;
  const auto sums_of = [&](int64_t task) {
    Arena arena(shared + task * bytes);
    return KeySums<C>(args, arena);
  };

  run_tasks(
      context, useful_threads(args), heads * parts,
      [&](Arena& arena) { return Backward<C>(args, blocks, parts == 1, arena); },
      [&](Backward<C>& worker, int64_t task) {
        const int64_t head = task / parts;
        if (rescues && !failures.has(head)) return;
        const KeySums<C> sums = parts == 1 ? worker.own_sums : sums_of(task);
        clear(sums.keys, args.keys);
        clear(sums.values, args.keys);
        bool finite = true;
        for (int64_t number = blocks.count - 1 - task % parts; number >= 0; number -= parts) {
          finite &= worker.run(Block(args, spans, blocks, head, number), sums);
        }
        if (parts == 1) finite &= sums.write_out(args, head, {0, args.keys});
        if (!finite && !rescues) failures.add(head);
      });
  if (parts == 1) return;

  const int64_t tiles = ceil_div(args.keys, kTileKeys);
  parallel_rows(heads * tiles, kTileKeys * parts * args.width, [&](int64_t index) {
    const int64_t head = index / tiles, first = index % tiles * kTileKeys;
    if (rescues && !failures.has(head)) return;
    const Range rows{first, lesser(first + kTileKeys, args.keys)};
    const KeySums<C> total = sums_of(head * parts);
    for (int64_t part = 1; part < parts; ++part) {
      const KeySums<C> other = sums_of(head * parts + part);
      add_rows(total.keys, other.keys, rows);
      add_rows(total.values, other.values, rows);
    }
    if (!total.write_out(args, head, rows) && !rescues) failures.add(head);
  });
}

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
