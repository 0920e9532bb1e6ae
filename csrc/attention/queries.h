// Blocks of queries. The heads of queries that share a head of keys are stacked, so "head" in these
// files is one head of keys in one batch.
#pragma once

#include "attention/operands.h"
#include "attention/spans.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

constexpr int64_t kBlockRows = 96, kTileKeys = 128;

// Cuts the stacked queries of a head into blocks of nearly one size.
struct Blocks {
  explicit Blocks(const Attention& args)
      : rows(args.group * args.queries),
        size(round_up(ceil_div(rows, greater(ceil_div(rows, kBlockRows), 1)), kGroupRows)),
        count(rows ? ceil_div(rows, size) : 0) {}

  int64_t rows, size, count;
};

// A block of a head.
struct Place {
  int64_t head, number;
};

// Calls body(place, the next place) for every `parts`-th block of a head, as one task of many.
// The last blocks of a causal head see the most keys, so they go first.
template <class Body>
void for_each_block(const Blocks& blocks, int64_t task, int64_t parts, const Body& body) {
  const auto first_of = [&](int64_t task) {
    return Place{task / parts, blocks.count - 1 - task % parts};
  };
  for (Place place = first_of(task); place.number >= 0; place.number -= parts) {
    body(place,
         place.number >= parts ? Place{place.head, place.number - parts} : first_of(task + 1));
  }
}

// Where a block's rows lie in the tensors that have one for each query.
class Queries {
 public:
  Queries(const Attention& args, const Blocks& blocks, Place place)
      : head(place.head),
        first(place.number * blocks.size),
        rows(lesser(blocks.size, blocks.rows - first)),
        args_(args) {}

  // Calls body(run, first row) for each head of queries among them.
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

  void announce(const Heads& tensor, int64_t width, Lookahead& ahead) const {
    for_each_run(tensor, width, [&](Run run, int64_t) { run.announce(ahead); });
  }
  // The number of its first row, among those of all heads.
  int64_t position() const { return head * args_.group * args_.queries + first; }

  const int64_t head, first, rows;

 protected:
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
