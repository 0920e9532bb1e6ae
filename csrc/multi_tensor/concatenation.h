// How CPU threads share a list of tensors.
#pragma once

#include "cpu/parallel.h"

namespace fusezoo::FUSEZOO_TARGET {

// All tensors laid end to end, so that threads share the elements evenly whatever the sizes.
class Concatenation {
 public:
  static constexpr int64_t kBlock = 4096;

  template <class CountOf>
  Concatenation(Context& context, int64_t tensors, const CountOf& count_of)
      : tensors_(tensors), spans_(static_cast<Span*>(context.scratch(tensors * sizeof(Span)))) {
    for (int64_t index = 0; index < tensors; ++index) {
      spans_[index] = {size_, size_ + count_of(index)};
      size_ = round_up(spans_[index].end, 64);  // a block then never cuts through a vector
    }
  }

  int64_t blocks() const { return ceil_div(size_, kBlock); }

  // Calls body(tensor, offset, count) for each part of a tensor that lies in the blocks.
  template <class Body>
  void visit(int64_t first_block, int64_t end_block, const Body& body) const {
    const int64_t begin = first_block * kBlock, end = end_block * kBlock;
    int64_t index = 0;
    for (int64_t beyond = tensors_; index < beyond;) {
      const int64_t middle = (index + beyond) / 2;
      spans_[middle].end <= begin ? index = middle + 1 : beyond = middle;
    }
    for (; index < tensors_ && spans_[index].begin < end; ++index) {
      const Span span = spans_[index];
      const int64_t from = greater(span.begin, begin);
      body(index, from - span.begin, lesser(span.end, end) - from);
    }
  }

 private:
  struct Span {
    int64_t begin, end;
  };
  int64_t tensors_;
  Span* spans_;
  int64_t size_ = 0;
};

constexpr int64_t kGrainBlocks = kGrainElements / Concatenation::kBlock;

}  // namespace fusezoo::FUSEZOO_TARGET
