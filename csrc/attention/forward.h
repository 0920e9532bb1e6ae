// Forward: a block of queries meets each tile of keys that it sees, and its output grows.
#pragma once

#include "attention/softmax.h"
#include "attention/tiles.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class C>
class Forward {
 public:
  Forward(const Attention& args, const Spans& spans, const Blocks& blocks, Arena& arena)
      : args_(args),
        spans_(spans),
        blocks_(blocks),
        decodes_(args.queries == 1 && args.group <= kMostDotted && !args.statistics),
        keys_(args, blocks, args.key, args.width, decodes_ ? Tiles<C>::kRows : Tiles<C>::kPanels,
              arena),
        values_(args, blocks, args.value, args.value_width, Tiles<C>::kRows, arena),
        softmax_(args, blocks, arena),
        queries_(arena.matrix<C>(blocks.size, args.width)),
        scores_(arena.matrix<C>(blocks.size, kTileKeys)),
        output_(arena.matrix<C>(blocks.size, args.value_width)) {}

  // Tells whether the output is finite.
  bool run(Place place, Place next) {
    const Block block(args_, spans_, blocks_, place, ahead_);
    block.read_rows<C>(args_.query, args_.width, args_.scale, queries_);
    clear(output_, block.rows);
    softmax_.start(block);
    const Range tiles = block.tiles();
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Tile<C> keys = keys_.of(block.head, tile);
      const Matrix<C> values = values_.of(block.head, tile).rows;
      if (decodes_) {
        block.score_by_dots(tile, queries_, keys.rows, args_.width, scores_);
      } else {
        look_ahead(block, tile, next);
        block.score(tile, queries_, keys.panels, args_.width, scores_);
      }
      softmax_.meet(block, tile, scores_);
      dispatch_bool(args_.drops, [&](auto drops) {
        softmax_.template weigh<false, drops>(block, tile, scores_, scores_);
      });
      for (int64_t row = 0; tile != tiles.begin && row < block.rows; ++row) {
        scale_output(row, softmax_.shrinks[row]);
      }
      block.mix(block.seen(tile), scores_, values, args_.value_width, output_);
    }
    softmax_.finish(block, false);
    if (args_.statistics && !is_rescue<C>(args_)) {
      softmax_.save(block, static_cast<C*>(args_.statistics));
    }
    for (int64_t row = 0; row < block.rows; ++row) scale_output(row, 1 / softmax_.totals[row]);
    return block.write_rows<C>(output_, args_.keep_scale, args_.output, args_.value_width);
  }

 private:
  // More rows than this pay for transposing the keys. Statistics need the scores that backward
  // gets.
  static constexpr int64_t kMostDotted = 4;

  void look_ahead(const Block& block, int64_t tile, Place next) {
    ahead_.reset();
    const bool is_last = tile + 1 == block.tiles().end;
    if (is_last) block.announce(args_.output, args_.value_width, ahead_);
    if (is_last && next.head == args_.batches * args_.key_heads) return;
    const int64_t head = is_last ? next.head : block.head;
    keys_.announce(head, is_last ? 0 : tile + 1, Tiles<C>::kPanels, ahead_);
    values_.announce(head, is_last ? 0 : tile + 1, Tiles<C>::kRows, ahead_);
    if (is_last) Queries(args_, blocks_, next).announce(args_.query, args_.width, ahead_);
  }

  FUSEZOO_INLINE void scale_output(int64_t row, C factor) {
    C* values = output_.at(row);
    for (int64_t i = 0, width = args_.value_width; i < width; i += kLanes<C>) {
      store(values + i, load<C>(values + i) * factor);
    }
  }

  const Attention& args_;
  const Spans& spans_;
  const Blocks& blocks_;
  const bool decodes_;
  Lookahead ahead_;
  Tiles<C> keys_, values_;
  Softmax<C> softmax_;
  Matrix<C> queries_, scores_, output_;
};

template <class C>
void run_forward(Context& context, const Attention& args, const Spans& spans, Failures& failures) {
  const Blocks blocks(args);
  const int64_t heads = args.batches * args.key_heads, threads = useful_threads(args);
  // No sum crosses blocks, so this cut may follow the threads.
  const int64_t parts = lesser(blocks.count, ceil_div(4 * threads, heads));
  run_tasks(
      context, threads, heads * parts,
      [&](Arena& arena) { return Forward<C>(args, spans, blocks, arena); },
      [&](Forward<C>& worker, int64_t task) {
        if (is_rescue<C>(args) && !failures.has(task / parts)) return;
        for_each_block(blocks, task, parts, [&](Place place, Place next) {
          if (!worker.run(place, next)) failures.add(place.head);
        });
      });
}

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
