// Which keys each row of a mask lets through. Causal, padding, window and packing masks all leave
// a row one unbroken span, so that nothing outside it is computed and the mask is not read again.
#pragma once

#include "attention/kernel.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

struct Range {
  int64_t begin, end;

  FUSEZOO_INLINE int64_t size() const { return end - begin; }
  FUSEZOO_INLINE bool empty() const { return end <= begin; }
  FUSEZOO_INLINE Range within(Range other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  FUSEZOO_INLINE Range joined(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {lesser(begin, other.begin), greater(end, other.end)};
  }
  FUSEZOO_INLINE Range shifted(int64_t by) const { return {begin + by, end + by}; }
  // Outwards, to multiples of a power of two.
  FUSEZOO_INLINE Range rounded(int64_t unit) const {
    return empty() ? Range{} : Range{begin & -unit, (end + unit - 1) & -unit};
  }
};

struct Span {
  Range keys;        // from the first visible key to the last
  const char* mask;  // the mask's row, unless it changes nothing between those two
};

// How many elements in a row have these bits. `step` is in bytes, and may be negative.
template <class U>
int64_t run_length(const char* start, int64_t step, int64_t count, U bits) {
  constexpr int64_t kSize = sizeof(U), kChunk = kLanes<U>;
  int64_t length = 0;
  if (step == kSize || step == -kSize) {
    const char* chunk = step < 0 ? start + (kChunk - 1) * step : start;
    while (length + kChunk <= count &&
           !any(load_raw<Vec<U>>(chunk + length * step, AllLanes{}) ^ bits)) {
      length += kChunk;
    }
  }
  while (length < count && load_raw<U>(start + length * step, AllLanes{}) == bits) ++length;
  return length;
}

template <class U>
Span span_of(const char* row, int64_t step, int64_t count, U hidden, U neutral) {
  const int64_t begin = run_length(row, step, count, hidden);
  const int64_t end = count - run_length(row + (count - 1) * step, -step, count - begin, hidden);
  const bool unbroken = run_length(row + begin * step, step, end - begin, neutral) == end - begin;
  return {{begin, end}, unbroken ? nullptr : row};
}

// The span of each row that the mask holds, found once for all the heads that share it.
class Spans {
 public:
  Spans(Context& context, const Attention& args)
      : args_(args),
        heads_(args.mask.head ? args.key_heads * args.group : 1),
        rows_(args.mask.row ? args.queries : 1) {
    if (!args.mask.data) return;
    const int64_t count = (args.mask.batch ? args.batches : 1) * heads_ * rows_;
    spans_ = static_cast<Span*>(context.scratch(count * sizeof(Span)));
    parallel_rows(count, args.keys / 4, [&](int64_t index) {
      const Heads& mask = args.mask;
      spans_[index] = scan(mask.data + index / rows_ / heads_ * mask.batch +
                           index / rows_ % heads_ * mask.head + index % rows_ * mask.row);
    });
  }

  // Those of `count` queries of one head, from `query` on.
  void fill(int64_t batch, int64_t head, int64_t query, int64_t count, Span* out) const {
    const Heads& mask = args_.mask;
    const Span everything{{0, args_.keys}, nullptr};
    const int64_t matrix = (mask.batch ? batch : 0) * heads_ + (mask.head ? head : 0);
    const int64_t step = spans_ && mask.row, last = args_.causal ? query : args_.keys;
    const Span* given = spans_ ? spans_ + matrix * rows_ + query * step : &everything;
    for (int64_t i = 0; i < count; ++i, given += step) {
      out[i] = {{given->keys.begin, lesser(given->keys.end, last + i + 1)}, given->mask};
    }
  }

 private:
  Span scan(const char* row) const {
    const int64_t step = args_.mask.column, count = args_.keys;
    if (args_.mask_is_boolean) return span_of<uint8_t>(row, step, count, 0, 1);
    switch (args_.mask.dtype) {  // hidden keys have -inf
      case DType::kFloat16:
        return span_of<uint16_t>(row, step, count, 0xfc00, 0);
      case DType::kBFloat16:
        return span_of<uint16_t>(row, step, count, 0xff80, 0);
      case DType::kFloat32:
        return span_of<uint32_t>(row, step, count, 0xff800000, 0);
      default:
        return span_of<uint64_t>(row, step, count, uint64_t{0xfff} << 52, 0);
    }
  }

  const Attention& args_;
  const int64_t heads_, rows_;
  Span* spans_ = nullptr;
};

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
