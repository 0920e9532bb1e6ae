// A block of queries, and its products with a tile of keys. The heads of queries that share a head
// of keys are stacked, so "head" here is one head of keys in one batch.
#pragma once

#include "attention/operands.h"
#include "attention/spans.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

#ifndef BLOCK_ROWS
#define BLOCK_ROWS 96
#endif
#ifndef TILE_KEYS
#define TILE_KEYS 128
#endif
constexpr int64_t kBlockRows = BLOCK_ROWS, kTileKeys = TILE_KEYS;
template <class C>
constexpr int64_t kTileStride = stride_for<C>(kTileKeys);

// Cuts the stacked queries of a head into blocks of nearly one size.
struct Blocks {
  explicit Blocks(const Attention& args)
      : rows(args.group * args.queries),
        size(round_up(ceil_div(rows, greater(ceil_div(rows, kBlockRows), 1)), kGroupRows)),
        count(rows ? ceil_div(rows, size) : 0) {}

  int64_t rows, size, count;
};

// Its rows go through the products in groups, each over the keys that any of its rows sees.
class Block {
 public:
  Block(const Attention& args, const Spans& all_spans, const Blocks& blocks, int64_t head,
        int64_t number)
      : head(head),
        first(number * blocks.size),
        rows(lesser(blocks.size, blocks.rows - first)),
        groups(ceil_div(rows, kGroupRows)),
        args_(args) {
    for_each_head([&](int64_t batch, int64_t query_head, int64_t query, Range run) {
      for (int64_t row = run.begin; row < run.end; ++row) {
        spans[row] = all_spans.of(batch, query_head, query++);
        Range& of_group = group_keys[row / kGroupRows];
        of_group = of_group.joined(spans[row].keys);
      }
    });
    for (int64_t group = 0; group < groups; ++group) keys = keys.joined(group_keys[group]);
  }

  Range tiles() const {
    return keys.empty() ? Range{} : Range{keys.begin / kTileKeys, ceil_div(keys.end, kTileKeys)};
  }
  static FUSEZOO_INLINE Range in_tile(Range keys, int64_t tile) {
    return keys.shifted(-tile * kTileKeys).within({0, kTileKeys});
  }
  // The columns of a tile that the products fill and read, in this row.
  template <class C>
  FUSEZOO_INLINE Range columns(int64_t row, int64_t tile) const {
    return in_tile(group_keys[static_cast<uint32_t>(row) / kGroupRows], tile).rounded(kLanes<C>);
  }

  // Calls body(run, first row) for the block's rows in a tensor that has one for each query.
  template <class Body>
  void for_each_run(const Heads& tensor, int64_t width, const Body& body) const {
    for_each_head([&](int64_t batch, int64_t query_head, int64_t query, Range run) {
      const int64_t offset = batch * tensor.batch + query_head * tensor.head + query * tensor.row;
      body(Run{tensor, tensor.data + offset, run.size(), width}, run.begin);
    });
  }
  template <class C>
  void read_rows(const Heads& tensor, int64_t width, C factor, Matrix<C> target) const {
    for_each_run(tensor, width,
                 [&](Run run, int64_t row) { read(run, factor, target.from(row, 0)); });
  }
  template <class C>
  bool write_rows(Matrix<C> source, C factor, const Heads& tensor, int64_t width) const {
    bool finite = true;
    for_each_run(tensor, width,
                 [&](Run run, int64_t row) { finite &= write(source.from(row, 0), factor, run); });
    return finite;
  }

  // out (rows, keys) = left (rows, width) times a tile's panels.
  template <class C>
  void score(int64_t tile, Matrix<C> left, const C* panels, int64_t width, Matrix<C> out) const {
    const Steps steps{left.stride, 1, kPanel<C>, out.stride, false};
    const Range all = in_tile(keys, tile).rounded(kPanel<C>);
    Range wanted[kGroups];
    for (int64_t group = 0; group < groups; ++group) {
      wanted[group] = columns<C>(group * kGroupRows, tile);
    }
    for (int64_t start = all.begin; start < all.end; start += kPanel<C>) {
      const C* panel = panels + start / kPanel<C> * panel_size<C>(width);
      for (int64_t group = 0, row = 0; group < groups; ++group, row += kGroupRows) {
        const Range part = wanted[group].within({start, start + kPanel<C>});
        if (part.empty()) continue;
        product<C>(lesser(kGroupRows, rows - row), part.size())(
            left.at(row), panel + (part.begin - start), out.at(row, part.begin), width, steps);
      }
    }
  }

  // out (rows, width) += weights (rows, keys) times right (keys, width).
  template <class C>
  void mix(int64_t tile, Matrix<C> weights, Matrix<C> right, int64_t width, Matrix<C> out) const {
    const Steps steps{weights.stride, 1, right.stride, out.stride, true};
    for (int64_t column = 0, count; column < width; column += count) {
      count = next_panel<C>(width - column);
      for (int64_t group = 0, row = 0; group < groups; ++group, row += kGroupRows) {
        const Range part = in_tile(group_keys[group], tile);
        if (part.empty()) continue;
        product<C>(lesser(kGroupRows, rows - row), count)(weights.at(row, part.begin),
                                                          right.at(part.begin, column),
                                                          out.at(row, column), part.size(), steps);
      }
    }
  }

  // For each kGroupRows keys of a tile, the rows from the first to the last that see any of them.
  struct Viewers {
    Range keys, rows[ceil_div(kTileKeys, kGroupRows)];
  };
  Viewers viewers(int64_t tile) const {
    Viewers found{in_tile(keys, tile), {}};
    const int64_t count = ceil_div(found.keys.size(), kGroupRows);
    for (int64_t index = 0; index < count; ++index) {
      const int64_t key = tile * kTileKeys + found.keys.begin + index * kGroupRows;
      const auto is_blind = [&](int64_t group) {
        return group_keys[group].within({key, key + kGroupRows}).empty();
      };
      Range seeing{0, groups};
      while (!seeing.empty() && is_blind(seeing.begin)) ++seeing.begin;
      while (!seeing.empty() && is_blind(seeing.end - 1)) --seeing.end;
      found.rows[index] = {seeing.begin * kGroupRows, lesser(seeing.end * kGroupRows, rows)};
    }
    return found;
  }

  // out (keys, width) += weights (rows, keys), transposed, times right (rows, width).
  template <class C>
  static void mix_transposed(const Viewers& viewers, Matrix<C> weights, Matrix<C> right,
                             int64_t width, Matrix<C> out) {
    const Steps steps{1, weights.stride, right.stride, out.stride, true};
    for (int64_t column = 0, count; column < width; column += count) {
      count = next_panel<C>(width - column);
      const Range* part = viewers.rows;
      for (int64_t key = viewers.keys.begin; key < viewers.keys.end; key += kGroupRows, ++part) {
        if (part->empty()) continue;
        product<C>(lesser(kGroupRows, viewers.keys.end - key), count)(
            weights.at(part->begin, key), right.at(part->begin, column), out.at(key, column),
            part->size(), steps);
      }
    }
  }

  static constexpr int64_t kGroups = kBlockRows / kGroupRows;

  const int64_t head, first, rows, groups;
  Span spans[kBlockRows];
  Range group_keys[kGroups], keys;

 private:
  // Calls body(batch, head of queries, first query, rows of the block).
  template <class Body>
  FUSEZOO_INLINE void for_each_head(const Body& body) const {
    const int64_t batch = head / args_.key_heads;
    int64_t query_head = head % args_.key_heads * args_.group + first / args_.queries;
    for (int64_t row = 0, query = first % args_.queries; row < rows; query = 0) {
      const int64_t end = lesser(rows, row + args_.queries - query);
      body(batch, query_head++, query, Range{row, end});
      row = end;
    }
  }

  const Attention& args_;
};

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
