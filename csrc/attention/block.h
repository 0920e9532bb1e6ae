// What a block of queries sees, and its products with a tile of keys.
#pragma once

#include "attention/queries.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// Consecutive rows of a product that need the same range of the other side.
struct Band {
  Range rows, across;
};

class Bands {
 public:
  FUSEZOO_INLINE void add(Range rows, Range across) {
    if (across.empty()) return;
    if (count_ > 0) {
      Band& last = bands_[count_ - 1];
      const bool is_alike = last.across.begin == across.begin && last.across.end == across.end;
      if (is_alike && last.rows.end == rows.begin) {
        last.rows.end = rows.end;
        return;
      }
    }
    bands_[count_++] = {rows, across};
  }
  const Band* begin() const { return bands_; }
  const Band* end() const { return bands_ + count_; }

 private:
  Band bands_[ceil_div(greater(kBlockRows, kTileKeys), kGroupRows)];
  int64_t count_ = 0;
};

// Its rows go through the products in groups, each over the keys that any of its rows sees.
class Block : public Queries {
 public:
  Block(const Attention& args, const Spans& all_spans, const Blocks& blocks, Place place,
        Lookahead& ahead)
      : Queries(args, blocks, place), groups(ceil_div(rows, kGroupRows)), ahead_(ahead) {
    for_each_head([&](int64_t batch, int64_t query_head, int64_t query, Range run) {
      all_spans.fill(batch, query_head, query, run.size(), spans + run.begin);
    });
    for (int64_t group = 0, row = 0; group < groups; ++group) {
      Range seen{};
      for (const int64_t end = lesser(rows, row + kGroupRows); row < end; ++row) {
        seen = seen.joined(spans[row].keys);
      }
      keys = keys.joined(group_keys[group] = seen);
    }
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

  // out (rows, keys) = left (rows, width) times a tile's panels.
  template <class C>
  void score(int64_t tile, Matrix<C> left, const C* panels, int64_t width, Matrix<C> out) const {
    const Steps steps{left.stride, 1, kPanel<C>, out.stride, false, ahead_};
    Bands bands;
    for (int64_t row = 0; row < rows; row += kGroupRows) {
      bands.add({row, lesser(row + kGroupRows, rows)}, columns<C>(row, tile));
    }
    const Range all = in_tile(keys, tile).rounded(kPanel<C>);
    for (int64_t start = all.begin; start < all.end; start += kPanel<C>) {
      const C* panel = panels + start / kPanel<C> * panel_size<C>(width);
      for (const Band& band : bands) {
        const Range part = band.across.within({start, start + kPanel<C>});
        if (part.empty()) continue;
        multiply(left.at(band.rows.begin), panel + (part.begin - start),
                 out.at(band.rows.begin, part.begin), band.rows.size(), part.size(), width, steps);
      }
    }
  }

  // As `score`, from a tile's rows.
  template <class C>
  void score_by_dots(int64_t tile, Matrix<C> left, Matrix<C> right, int64_t width,
                     Matrix<C> out) const {
    for (int64_t row = 0; row < rows; ++row) {
      const Range own = in_tile(spans[row].keys, tile);
      const int64_t begin = own.begin & -kLanes<C>;
      if (!own.empty())
        dot_rows(left.at(row), right.from(begin, 0), own.end - begin, width, out.at(row, begin));
    }
  }

  // Each row, with the keys of a tile that its group sees.
  Bands seen(int64_t tile) const {
    Bands bands;
    for (int64_t group = 0, row = 0; group < groups; ++group, row += kGroupRows) {
      bands.add({row, lesser(row + kGroupRows, rows)}, in_tile(group_keys[group], tile));
    }
    return bands;
  }

  // Each key of a tile, with the rows from the first to the last that see its group of keys.
  Bands seeing(int64_t tile) const {
    const Bands by_row = seen(tile);
    const Range all = in_tile(keys, tile);
    Bands bands;
    for (int64_t key = all.begin; key < all.end; key += kGroupRows) {
      const Range group{key, lesser(key + kGroupRows, all.end)};
      const Band *first = by_row.begin(), *last = by_row.end() - 1;
      while (first <= last && first->across.within(group).empty()) ++first;
      if (first > last) continue;
      while (last->across.within(group).empty()) --last;
      bands.add(group, {first->rows.begin, last->rows.end});
    }
    return bands;
  }

  // out (rows, width) += weights (rows, keys) times right (keys, width), over what is `seen`.
  template <class C>
  void mix(const Bands& seen, Matrix<C> weights, Matrix<C> right, int64_t width,
           Matrix<C> out) const {
    add_product(seen, weights.data, {weights.stride, 1, right.stride, out.stride, true, ahead_},
                right, width, out);
  }

  // out (keys, width) += weights (rows, keys), transposed, times right (rows, width).
  template <class C>
  void mix_transposed(const Bands& seeing, Matrix<C> weights, Matrix<C> right, int64_t width,
                      Matrix<C> out) const {
    add_product(seeing, weights.data, {1, weights.stride, right.stride, out.stride, true, ahead_},
                right, width, out);
  }

  static constexpr int64_t kGroups = kBlockRows / kGroupRows;

  const int64_t groups;
  Span spans[kBlockRows];
  Range group_keys[kGroups], keys{};

 private:
  template <class C>
  static void add_product(const Bands& bands, const C* left, const Steps& steps, Matrix<C> right,
                          int64_t width, Matrix<C> out) {
    for (int64_t column = 0, count; column < width; column += count) {
      count = next_panel<C>(width - column);
      for (const Band& band : bands) {
        const int64_t row = band.rows.begin, depth = band.across.begin;
        multiply(left + row * steps.left_row + depth * steps.left_depth, right.at(depth, column),
                 out.at(row, column), band.rows.size(), count, band.across.size(), steps);
      }
    }
  }

  Lookahead& ahead_;
};

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
