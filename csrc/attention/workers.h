// Threads that each own a workspace, and take tasks as they come: masks make those unequal.
#pragma once

#include "attention/kernel.h"
#include "attention/product.h"
#include "cpu/parallel.h"

namespace fusezoo::FUSEZOO_TARGET {
namespace {

// Hands out pieces of a workspace. Over no memory, it measures one.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : next_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    T* piece = reinterpret_cast<T*>(next_);
    next_ += round_up(count * sizeof(T), 64);
    return piece;
  }
  template <class C>
  Matrix<C> matrix(int64_t rows, int64_t width) {
    return {take<C>(rows * stride_for<C>(width)), stride_for<C>(width)};
  }
  int64_t measured() const { return next_; }

 private:
  uintptr_t next_;
};

// How many threads the call keeps busy for longer than it takes to wake them.
int64_t useful_threads(const Attention& args) {
  constexpr double kLeastProducts = 1 << 18, kRowsThatPackingCosts = 8;
  const double products = (args.group * args.queries + kRowsThatPackingCosts) * args.batches *
                          args.key_heads * args.keys * (args.width + args.value_width);
  return products < args.threads * kLeastProducts ? greater(products / kLeastProducts, 1)
                                                  : args.threads;
}

// Calls body(worker, task) for each task. `make(arena)` gives a worker.
template <class Make, class Body>
void run_tasks(Context& context, int64_t threads, int64_t tasks, const Make& make,
               const Body& body) {
  Arena yardstick;
  make(yardstick);
  const int64_t bytes = yardstick.measured(), workers = lesser(threads, tasks);
  char* memory = static_cast<char*>(context.scratch(workers * bytes));
  // Each works through a stretch of its own, so that it knows what to prefetch, and then helps.
  constexpr int64_t kApart = 16;
  int64_t* next = static_cast<int64_t*>(context.scratch(workers * kApart * sizeof(int64_t)));
  for (int64_t index = 0; index < workers; ++index) next[index * kApart] = index * tasks / workers;
  parallel_for(workers, 1, [&](int64_t index, int64_t) {
    Arena arena(memory + index * bytes);
    auto worker = make(arena);
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t owner = (index + turn) % workers, end = (owner + 1) * tasks / workers;
      for (int64_t task;
           (task = __atomic_fetch_add(next + owner * kApart, 1, __ATOMIC_RELAXED)) < end;) {
        body(worker, task);
      }
    }
  });
}

template <class C>
bool is_rescue(const Attention& args) {
  return sizeof(C) == 8 && args.query.dtype != DType::kFloat64;
}

// The heads that overflowed float, or met a NaN. Those run again, in double.
class Failures {
 public:
  Failures(Context& context, int64_t heads)
      : flags_(static_cast<bool*>(__builtin_memset(context.scratch(heads + 1), 0, heads + 1))) {}

  void add(int64_t head) {
    __atomic_store_n(flags_ + head + 1, true, __ATOMIC_RELAXED);
    __atomic_store_n(flags_, true, __ATOMIC_RELAXED);
  }
  bool has(int64_t head) const { return __atomic_load_n(flags_ + head + 1, __ATOMIC_RELAXED); }
  bool has_any() const { return flags_[0]; }

 private:
  bool* flags_;
};

template <class C>
void announce(Matrix<C> matrix, int64_t rows, Lookahead& ahead) {
  ahead.add(matrix.data, rows, matrix.stride * sizeof(C), matrix.stride * sizeof(C));
}

template <class C>
void clear(Matrix<C> matrix, int64_t rows) {
  __builtin_memset(matrix.data, 0, rows * matrix.stride * sizeof(C));
}

}  // namespace
}  // namespace fusezoo::FUSEZOO_TARGET
