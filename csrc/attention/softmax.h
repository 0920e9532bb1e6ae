// The online softmax of a block, a tile at a time. Sums stay vectors until the last tile is done.
#pragma once

#include "attention/keep_bits.h"
#include "common/math.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

template <class C>
constexpr C kHidden = -__builtin_inf();

// exp(x) for x <= 0, or zero where that would be a denormal, which products are slow on.
template <class C>
FUSEZOO_INLINE Vec<C> decay(Vec<C> x) {
  constexpr C kLeast = sizeof(C) == 4 ? -87 : -708;
  return x < kLeast ? Vec<C>{} : exponential<C>(x, Vec<C>{});
}

// A NaN may be passed over: it shows in the weights.
template <class V>
FUSEZOO_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class C>
class Softmax {
 public:
  static constexpr int64_t kPaddedRows = round_up(kBlockRows, kLanes<C>);

  Softmax(const Attention& args, const Blocks& blocks, Arena& arena)
      : bits(args, blocks, arena), args_(args) {}

  void start(const Block& block) {
    // Finite, so that a row that has seen nothing yet has weights of 0 and not NaN.
    constexpr C kLowest = sizeof(C) == 4 ? -__FLT_MAX__ : -__DBL_MAX__;
    for (int64_t row = 0; row < round_up(block.rows, kLanes<C>); ++row) {
      maxima[row] = kLowest;
      sums_[row] = dots_[row] = Vec<C>{};
    }
    if (args_.drops) bits.draw(block);
  }

  // Masks a tile's scores, raises the maxima to them, and sets `shrinks` to what that takes of the
  // earlier weights.
  void meet(const Block& block, int64_t tile, Matrix<C> scores) {
    for (int64_t first = 0; first < block.rows; first += kLanes<C>) {
      Vec<C> highest[kLanes<C>];
      for (int64_t i = 0; i < kLanes<C>; ++i) {
        const int64_t row = first + i;
        const Range columns = row < block.rows ? block.columns<C>(row, tile) : Range{};
        Vec<C> even = splat(kHidden<C>), odd = even;
        if (!columns.empty()) {
          C* values = scores.at(row);
          mask(block.spans[row], tile, columns, values);
          int64_t at = columns.begin;
          for (; at + kLanes<C> < columns.end; at += 2 * kLanes<C>) {
            even = larger(even, load<C>(values + at));
            odd = larger(odd, load<C>(values + at + kLanes<C>));
          }
          if (at < columns.end) even = larger(even, load<C>(values + at));
        }
        highest[i] = larger(even, odd);
      }
      const Vec<C> before = load<C>(maxima + first);
      const Vec<C> now =
          larger(fold<C>(highest, [](auto a, auto b) { return larger(a, b); }), before);
      store(maxima + first, now);
      store(shrinks + first, decay<C>(before - now));
    }
  }

  // Turns scores into weights that are yet to be normalised. Forward drops those. Backward drops
  // their gradients instead, and sums the products of the two.
  template <bool kBackward, bool kDrops>
  void weigh(const Block& block, int64_t tile, Matrix<C> scores, Matrix<C> grads) {
    for (int64_t row = 0; row < block.rows; ++row) {
      const Range columns = block.columns<C>(row, tile);
      C *values = scores.at(row), *grad_values = grads.at(row);
      const C maximum = maxima[row];
      const RowBits keep = bits.of(row, tile);
      Vec<C> sum{}, dot{};
      for (int64_t at = columns.begin; at < columns.end; at += kLanes<C>) {
        const Vec<C> weight = decay<C>(load<C>(values + at) - maximum);
        sum += weight;
        store(values + at, kDrops && !kBackward ? where_bits(keep.at(at), weight) : weight);
        if constexpr (kBackward) {
          Vec<C> grad = load<C>(grad_values + at);
          if constexpr (kDrops) store(grad_values + at, grad = where_bits(keep.at(at), grad));
          dot = mul_add(weight, grad, dot);
        }
      }
      const Vec<C> shrink = splat(shrinks[row]);
      sums_[row] = mul_add(sums_[row], shrink, sum);
      if constexpr (kBackward) dots_[row] = mul_add(dots_[row], shrink, dot);
    }
  }

  // Sets `totals`, and for backward `means`. A row that sees no key gets zeros from them.
  void finish(const Block& block, bool backward) {
    const auto add = [](auto a, auto b) { return a + b; };
    for (int64_t row = 0; row < block.rows; row += kLanes<C>) {
      store(totals + row, fold<C>(sums_ + row, add));
    }
    for (int64_t row = 0; row < block.rows; ++row) {
      if (block.spans[row].keys.empty()) totals[row] = 1;
    }
    for (int64_t row = 0; backward && row < block.rows; row += kLanes<C>) {
      store(means + row, fold<C>(dots_ + row, add) / load<C>(totals + row));
    }
  }

  // Hides the `columns` of a row's scores that are outside its span, and applies its mask.
  FUSEZOO_INLINE void mask(const Span& span, int64_t tile, Range columns, C* scores) const {
    const Range own = Block::in_tile(span.keys, tile);
    if (span.mask && !own.empty()) {
      add_mask(span.mask + (tile * kTileKeys + own.begin) * args_.mask.column, own.size(),
               scores + own.begin);
    }
    using Index = LaneOf<Mask<C>>;
    const auto hide = [&](int64_t at) FUSEZOO_LAMBDA {
      const Mask<C> keys = lane_numbers<C>() + static_cast<Index>(at);
      const auto seen =
          (keys >= static_cast<Index>(own.begin)) & (keys < static_cast<Index>(own.end));
      store(scores + at, seen ? load<C>(scores + at) : splat(kHidden<C>));
    };
    int64_t at = columns.begin;
    for (; at < own.begin && at < columns.end; at += kLanes<C>) hide(at);
    for (at = greater(at, own.end & -kLanes<C>); at < columns.end; at += kLanes<C>) hide(at);
  }

  void save(const Block& block, C* statistics) const {
    for (int64_t row = 0; row < block.rows; ++row) {
      statistics[2 * (block.position() + row)] = maxima[row];
      statistics[2 * (block.position() + row) + 1] = totals[row];
    }
  }
  // In place of `start` and all that follows it, but for the means.
  void restore(const Block& block, const C* statistics) {
    for (int64_t row = 0; row < block.rows; ++row) {
      maxima[row] = statistics[2 * (block.position() + row)];
      totals[row] = statistics[2 * (block.position() + row) + 1];
    }
    if (args_.drops) bits.draw(block);
  }

  KeepBits bits;
  alignas(64) C maxima[kPaddedRows], shrinks[kPaddedRows], totals[kPaddedRows];
  alignas(64) C means[kPaddedRows];  // of the weights' gradients, under the weights

 private:
  __attribute__((noinline)) void add_mask(const char* mask, int64_t count, C* scores) const {
    const int64_t step = args_.mask.column;
    if (!args_.mask_is_boolean) {
      alignas(64) C terms[kTileKeys];
      read<C>({args_.mask, const_cast<char*>(mask), 1, count}, 1, {terms, 0});
      for (int64_t i = 0; i < count; ++i) scores[i] += terms[i];
    } else if (step == 1) {
      for (int64_t i = 0; i < count; ++i) scores[i] = mask[i] ? scores[i] : kHidden<C>;
    } else {
      for (int64_t i = 0; i < count; ++i) scores[i] = mask[i * step] ? scores[i] : kHidden<C>;
    }
  }

  const Attention& args_;
  Vec<C> sums_[kPaddedRows], dots_[kPaddedRows];
};

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
