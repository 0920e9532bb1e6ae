// Backward. A score's gradient needs sums over its whole row, which come in one of two ways:
// - from forward's statistics and its output, if that is as precise as the compute type;
// - from a first pass over the keys, which keeps the block's weights and their gradients.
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
  Backward(const Attention& args, const Spans& spans, const Blocks& blocks, bool has_own_sums,
           Arena& arena)
      : own_sums(args, arena, has_own_sums),
        args_(args),
        spans_(spans),
        blocks_(blocks),
        surveys_(!args.statistics || is_rescue<C>(args)),
        keys_(args, blocks, args.key, args.width, Tiles<C>::kBoth, arena),
        values_(args, blocks, args.value, args.value_width, Tiles<C>::kPanels, arena),
        softmax_(args, blocks, arena),
        queries_(arena.matrix<C>(blocks.size, args.width)),
        grad_output_(arena.matrix<C>(blocks.size, args.value_width)),
        grad_queries_(arena.matrix<C>(blocks.size, greater(args.width, args.value_width))) {
    const int64_t tiles = surveys_ ? ceil_div(args.keys, kTileKeys) : 1;
    kept_ = arena.matrix<C>(2 * tiles * blocks.size, kTileKeys);
    tile_maxima_ = arena.matrix<C>(tiles, kBlockRows);
  }

  // Tells whether the queries' gradient is finite.
  bool run(Place place, Place next, const KeySums<C>& sums) {
    [[maybe_unused]] const FlushDenormals flush;
    const Block block(args_, spans_, blocks_, place, ahead_);
    block.read_rows<C>(args_.query, args_.width, args_.scale, queries_);
    block.read_rows<C>(args_.grad_output, args_.value_width, args_.keep_scale, grad_output_);
    surveys_ ? survey(block) : recall(block);

    clear(grad_queries_, block.rows);
    if (args_.grad_scores.data && !is_rescue<C>(args_)) clear_grad_scores(block);
    // After a survey, the last tiles are the ones still in the cache.
    const Range tiles = block.tiles();
    for (int64_t tile = tiles.end - 1; tile >= tiles.begin; --tile) {
      const Matrix<C> weights = kept(tile, 0), grads = kept(tile, 1);
      const Tile<C> keys = keys_.of(block.head, tile);
      const C* values = surveys_ ? nullptr : values_.of(block.head, tile).panels;
      look_ahead(block, tile, next, sums);
      if (!surveys_) score(block, tile, keys.panels, values);
      dispatch_bool(args_.drops, [&](auto drops) {
        surveys_ ? normalise<true, drops>(block, tile) : normalise<false, drops>(block, tile);
      });
      const Bands seeing = block.seeing(tile);
      const int64_t first = tile * kTileKeys;
      block.mix(block.seen(tile), grads, keys.rows, args_.width, grad_queries_);
      block.mix_transposed(seeing, grads, queries_, args_.width, sums.keys.from(first, 0));
      block.mix_transposed(seeing, weights, grad_output_, args_.value_width,
                           sums.values.from(first, 0));
      if (args_.grad_scores.data) write_grad_scores(block, tile, grads);
    }
    return block.write_rows<C>(grad_queries_, args_.scale, args_.grad_query, args_.width);
  }

  const KeySums<C> own_sums;

 private:
  // A tile's weights (0), or their gradients (1).
  Matrix<C> kept(int64_t tile, int which) const {
    return kept_.from((2 * tile * surveys_ + which) * blocks_.size, 0);
  }

  void score(const Block& block, int64_t tile, const C* keys, const C* values) const {
    block.score(tile, queries_, keys, args_.width, kept(tile, 0));
    block.score(tile, grad_output_, values, args_.value_width, kept(tile, 1));
  }

  void survey(const Block& block) {
    softmax_.start(block);
    const Range tiles = block.tiles();
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const C *keys = keys_.of(block.head, tile).panels,
              *values = values_.of(block.head, tile).panels;
      ahead_.reset();
      if (tile + 1 < tiles.end) {
        keys_.announce(block.head, tile + 1, Tiles<C>::kPanels, ahead_);
        values_.announce(block.head, tile + 1, Tiles<C>::kPanels, ahead_);
        if (outgrows_cache<C>(args_)) announce(kept(tile + 1, 0), 2 * blocks_.size, ahead_);
      } else {
        block.announce(args_.grad_query, args_.width, ahead_);
      }
      score(block, tile, keys, values);
      softmax_.meet(block, tile, kept(tile, 0));
      dispatch_bool(args_.drops, [&](auto drops) {
        softmax_.template weigh<true, drops>(block, tile, kept(tile, 0), kept(tile, 1));
      });
      __builtin_memcpy(tile_maxima_.at(tile), softmax_.maxima, block.rows * sizeof(C));
    }
    softmax_.finish(block, true);
  }

  // The mean gradient of a row's weights is its output's gradient times its output.
  void recall(const Block& block) {
    softmax_.restore(block, static_cast<const C*>(args_.statistics));
    const Matrix<C> output = grad_queries_;
    const C unscale = args_.keep_scale ? 1 / args_.keep_scale : 0;
    block.read_rows<C>(args_.output, args_.value_width, unscale, output);
    for (int64_t row = 0; row < block.rows; ++row) {
      Vec<C> dot{};
      for (int64_t i = 0; i < args_.value_width; i += kLanes<C>) {
        dot = mul_add(load<C>(output.at(row, i)), load<C>(grad_output_.at(row, i)), dot);
      }
      softmax_.means[row] = sum_lanes(dot);
    }
  }

  void look_ahead(const Block& block, int64_t tile, Place next, const KeySums<C>& sums) {
    ahead_.reset();
    if (tile > block.tiles().begin) {
      keys_.announce(block.head, tile - 1, surveys_ ? Tiles<C>::kRows : Tiles<C>::kBoth, ahead_);
      if (!surveys_) values_.announce(block.head, tile - 1, Tiles<C>::kPanels, ahead_);
      if (!outgrows_cache<C>(args_)) return;
      if (surveys_) announce(kept(tile - 1, 0), 2 * blocks_.size, ahead_);
      announce(sums.keys.from((tile - 1) * kTileKeys, 0), kTileKeys, ahead_);
      return announce(sums.values.from((tile - 1) * kTileKeys, 0), kTileKeys, ahead_);
    }
    if (!surveys_) block.announce(args_.grad_query, args_.width, ahead_);
    if (next.head == args_.batches * args_.key_heads) return;
    const Queries queries(args_, blocks_, next);
    queries.announce(args_.query, args_.width, ahead_);
    queries.announce(args_.grad_output, args_.value_width, ahead_);
    if (!surveys_) queries.announce(args_.output, args_.value_width, ahead_);
    if (next.head == block.head) return;
    const int64_t first_tile = surveys_ ? 0 : (args_.keys - 1) / kTileKeys;
    keys_.announce(next.head, first_tile, Tiles<C>::kBoth, ahead_);
    values_.announce(next.head, first_tile, Tiles<C>::kPanels, ahead_);
    key_rows(args_, args_.grad_key, block.head, 0, args_.keys, args_.width).announce(ahead_);
    key_rows(args_, args_.grad_value, block.head, 0, args_.keys, args_.value_width)
        .announce(ahead_);
  }

  // Leaves the weights that met the values, and the gradient of the scores.
  template <bool kSurveyed, bool kDrops>
  void normalise(const Block& block, int64_t tile) {
    alignas(64) C factors[Softmax<C>::kPaddedRows];
    for_each_vector<C>(block.rows, [&](int64_t row, auto lanes) FUSEZOO_LAMBDA {
      Vec<C> lag{};
      if constexpr (kSurveyed) {
        lag = load<C>(tile_maxima_.at(tile, row), lanes) - load<C>(softmax_.maxima + row, lanes);
      }
      store(factors + row, decay<C>(lag) / load<C>(softmax_.totals + row, lanes));
    });
    const Matrix<C> weights = kept(tile, 0), grads = kept(tile, 1);
    const Range all = Block::in_tile(block.keys, tile).rounded(kLanes<C>);
    for (int64_t row = 0; row < block.rows; ++row) {
      const Range columns = block.columns<C>(row, tile);
      C *weight_row = weights.at(row), *grad_row = grads.at(row);
      if (!kSurveyed) softmax_.mask(block.spans[row], tile, columns, weight_row);
      const C factor = factors[row], mean = softmax_.means[row], maximum = softmax_.maxima[row];
      const RowBits keep = softmax_.bits.of(row, tile);
      for (int64_t at = columns.begin; at < columns.end; at += kLanes<C>) {
        Vec<C> weight = load<C>(weight_row + at), grad = load<C>(grad_row + at);
        weight = (kSurveyed ? weight : decay<C>(weight - maximum)) * factor;
        if (kDrops && !kSurveyed) grad = where_bits(keep.at(at), grad);
        store(grad_row + at, weight * (grad - mean));
        store(weight_row + at, kDrops ? where_bits(keep.at(at), weight) : weight);
      }
      // The transposed products read the rows of other groups too.
      for (int64_t at = all.begin; columns.size() < all.size() && at < all.end; at += kLanes<C>) {
        if (at >= columns.begin && at < columns.end) continue;
        store(weight_row + at, Vec<C>{});
        store(grad_row + at, Vec<C>{});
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
  const Spans& spans_;
  const Blocks& blocks_;
  const bool surveys_;
  Lookahead ahead_;
  Tiles<C> keys_, values_;
  Softmax<C> softmax_;
  Matrix<C> queries_, grad_output_, grad_queries_, kept_, tile_maxima_;
};

// Where heads are few, threads share one, each with sums of its own. The cut follows the shape.
int64_t parts_of_a_head(int64_t heads, const Blocks& blocks) {
  constexpr int64_t kEnoughTasks = 8, kLeastRows = 256;
  int64_t parts = heads == 1 && blocks.count > 1 ? 2 : 1;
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
void run_backward(Context& context, const Attention& args, const Spans& spans, Failures& failures) {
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
      [&](Arena& arena) { return Backward<C>(args, spans, blocks, parts == 1, arena); },
      [&](Backward<C>& worker, int64_t task) {
        const int64_t head = task / parts;
        if (is_rescue<C>(args) && !failures.has(head)) return;
        const KeySums<C> sums = parts == 1 ? worker.own_sums : sums_of(task);
        clear(sums.keys, args.keys);
        clear(sums.values, args.keys);
        bool finite = true;
        for_each_block(blocks, task, parts,
                       [&](Place place, Place next) { finite &= worker.run(place, next, sums); });
        if (parts == 1) finite &= sums.write_out(args, head, {0, args.keys});
        if (!finite) failures.add(head);
      });
  if (parts == 1) return;

  const int64_t tiles = ceil_div(args.keys, kTileKeys);
  parallel_rows(heads * tiles, kTileKeys * parts * args.width, [&](int64_t index) {
    const int64_t head = index / tiles, first = index % tiles * kTileKeys;
    if (is_rescue<C>(args) && !failures.has(head)) return;
    const Range rows{first, lesser(first + kTileKeys, args.keys)};
    const KeySums<C> total = sums_of(head * parts);
    for (int64_t part = 1; part < parts; ++part) {
      const KeySums<C> other = sums_of(head * parts + part);
      add_rows(total.keys, other.keys, rows);
      add_rows(total.values, other.values, rows);
    }
    if (!total.write_out(args, head, rows)) failures.add(head);
  });
}

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
