// Keys or values in the compute type, a tile at a time: as rows, as transposed panels, or both.
#pragma once

#include "attention/block.h"
#include "attention/workers.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class C>
struct Tile {
  Matrix<C> rows;
  C* panels;
};

template <class C>
bool outgrows_cache(const Attention& args) {
  return args.keys * (args.width + args.value_width) * int64_t{sizeof(C)} > 256 << 10;
}

// A tile is packed when a block first sees it, and kept if another block may.
template <class C>
class Tiles {
 public:
  enum Forms { kRows = 1, kPanels = 2, kBoth = 3 };

  Tiles(const Attention& args, const Blocks& blocks, const Heads& tensor, int64_t width,
        Forms forms, Arena& arena)
      : args_(args),
        tensor_(tensor),
        width_(width),
        forms_(forms),
        in_place_(forms == kRows && blocks.rows <= kGroupRows && lies_packed(tensor, width)),
        slots_(blocks.count > 1 ? ceil_div(args.keys, kTileKeys) : 1),
        held_(arena.take<int64_t>(slots_)) {
    const int64_t keys = lesser(slots_ * kTileKeys, round_up(args.keys, kPanel<C>));
    rows_ = arena.matrix<C>(forms & kRows ? keys : kLanes<C>, width);
    panels_ = arena.take<C>(forms & kPanels ? keys / kPanel<C> * panel_size<C>(width) : 0);
  }

  Tile<C> of(int64_t head, int64_t tile) {
    if (in_place_) {
      return {{reinterpret_cast<C*>(source(head, tile).start), tensor_.row / int64_t{sizeof(C)}},
              nullptr};
    }
    if (head != head_) {
      head_ = head;
      for (int64_t slot = 0; slot < slots_; ++slot) held_[slot] = -1;
    }
    const Tile<C> packed = in_slot(slot_of(tile));
    if (held_[slot_of(tile)] != tile) {
      held_[slot_of(tile)] = tile;
      const Run run = source(head, tile);
      forms_& kPanels ? read_panels(run, packed.panels, packed.rows, forms_ & kRows)
                      : read<C>(run, 1, packed.rows);
    }
    return packed;
  }

  // A head that is small stays in the cache, once it is packed.
  void announce(int64_t head, int64_t tile, Forms wanted, Lookahead& ahead) const {
    if (head != head_ || held_[slot_of(tile)] != tile) return source(head, tile).announce(ahead);
    if (!outgrows_cache<C>(args_)) return;
    const Tile<C> packed = in_slot(slot_of(tile));
    const Matrix<C> panels{packed.panels, panel_size<C>(width_)};
    if (wanted & kPanels) FUSEZOO_TARGET::announce(panels, kTileKeys / kPanel<C>, ahead);
    if (wanted & kRows) FUSEZOO_TARGET::announce(packed.rows, kTileKeys, ahead);
  }

 private:
  static bool lies_packed(const Heads& tensor, int64_t width) {
    const DType own = sizeof(C) == 4 ? DType::kFloat32 : DType::kFloat64;
    return tensor.dtype == own && tensor.column == sizeof(C) && width % kLanes<C> == 0;
  }
  int64_t slot_of(int64_t tile) const { return slots_ > 1 ? tile : 0; }
  Tile<C> in_slot(int64_t slot) const {
    return {rows_.from(forms_ & kRows ? slot * kTileKeys : 0, 0),
            panels_ + slot * kTileKeys / kPanel<C> * panel_size<C>(width_)};
  }
  Run source(int64_t head, int64_t tile) const {
    const int64_t first = tile * kTileKeys;
    return key_rows(args_, tensor_, head, first, lesser(kTileKeys, args_.keys - first), width_);
  }

  const Attention& args_;
  const Heads& tensor_;
  const int64_t width_;
  const Forms forms_;
  const bool in_place_;  // for rows that are used only once
  const int64_t slots_;
  int64_t* const held_;
  int64_t head_ = -1;
  Matrix<C> rows_;
  C* panels_;
};

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
