// Shared memory, with a record for each byte of who touched it and when. That finds a race in
// whatever order the threads happen to run, and any read of what the block has not written.

#include <algorithm>
#include <vector>

#include "emulated_device.h"
#include "emulator.h"

namespace emulator {
namespace {

// A moment is the count of barriers so far. A touch is ordered by any barrier with a later one.
struct Touch {
  uint64_t moment : 53, rank : 10, atomic : 1;
};

struct Shadow {
  Touch write, first_read, last_read;
};

struct Variable {
  size_t bytes = 0;
  uint64_t last_block = 0;
  std::vector<Shadow> shadows;
};

// Each variable starts a slot of its own, as `__shared__` aligns it.
constexpr size_t kSlotBytes = 65536;
uintptr_t first_slot;
std::vector<Variable> variables;

// With as much again on either side, in which any access is a fault.
alignas(16) char dynamic_area[3 * kMaxSharedBytes];
char* const dynamic_memory = dynamic_area + kMaxSharedBytes;
Variable dynamic_variable;

uint64_t now = 1, block_began, block_ordered;
uint64_t lanes_ordered[kMaxThreads][kWarpSize];
size_t block_bytes;

bool races_with(Touch earlier) {
  if (earlier.moment < block_ordered || earlier.rank == running_rank) return false;
  return earlier.rank / kWarpSize != running_rank / kWarpSize ||
         earlier.moment >= lanes_ordered[running_rank][earlier.rank % kWarpSize];
}

void touch(Shadow& shadow, Access access, const void* code) {
  const auto check = [&](Touch earlier, const char* verb) {
    if (!races_with(earlier)) return;
    thread_fault(
        format("race on shared memory: no barrier since thread %d %s it", int(earlier.rank), verb),
        code);
  };
  const Touch current = {now, uint64_t(running_rank), access == Access::kAtomic};
  if (access != Access::kWrite && shadow.write.moment < block_began) {
    thread_fault("read of shared memory that this block has not written yet", code);
  }
  if (!(current.atomic && shadow.write.atomic)) check(shadow.write, "wrote");
  if (access == Access::kRead) {
    if (shadow.first_read.moment < block_ordered) shadow.first_read = current;
    if (shadow.first_read.rank != current.rank || shadow.first_read.moment != now) {
      shadow.last_read = current;
    }
  } else {
    check(shadow.first_read, "read");
    check(shadow.last_read, "read");
    shadow.write = current;
  }
}

void touch(Variable& variable, ptrdiff_t offset, size_t bytes, Access access, const void* code) {
  if (offset < 0 || offset + bytes > variable.bytes) {
    thread_fault(format("out of bounds: %zu bytes at offset %td of %zu bytes of shared memory",
                        bytes, offset, variable.bytes),
                 code);
  }
  if (variable.last_block != block_began) {
    variable.last_block = block_began;
    variable.shadows.resize(std::max(variable.shadows.size(), variable.bytes));
    if (&variable != &dynamic_variable) block_bytes += variable.bytes;
    if (block_bytes > kMaxSharedBytes) {
      thread_fault(format("static and dynamic shared memory come to %zu bytes, past the limit of "
                          "%zu",
                          block_bytes, kMaxSharedBytes),
                   code);
    }
  }
  for (size_t byte = 0; byte < bytes; ++byte) touch(variable.shadows[offset + byte], access, code);
}

}  // namespace

void* dynamic_shared_memory() { return dynamic_memory; }

void begin_block_memory(size_t dynamic_bytes) {
  block_began = block_ordered = ++now;
  block_bytes = dynamic_variable.bytes = dynamic_bytes;
}

void order_block() { block_ordered = ++now; }

void order_lanes(int warp, unsigned mask) {
  ++now;
  for (unsigned lanes = mask; lanes; lanes &= lanes - 1) {
    uint64_t* ordered = lanes_ordered[warp * kWarpSize + __builtin_ctz(lanes)];
    for (unsigned rest = mask; rest; rest &= rest - 1) ordered[__builtin_ctz(rest)] = now;
  }
}

bool check_shared(uintptr_t address, size_t bytes, Access access, const void* code) {
  if (address - uintptr_t(dynamic_area) < sizeof(dynamic_area)) {
    touch(dynamic_variable, address - uintptr_t(dynamic_memory), bytes, access, code);
    return true;
  }
  const size_t slot = (address - first_slot) / kSlotBytes;
  if (slot >= variables.size()) return false;
  touch(variables[slot], (address - first_slot) % kSlotBytes, bytes, access, code);
  return true;
}

// Variables are declared in the order of their addresses.
EMULATOR_EXPORT void emulator_declare_shared(uintptr_t address, size_t bytes) {
  if (variables.empty()) first_slot = address;
  variables.resize((address - first_slot) / kSlotBytes + 1);
  variables.back().bytes = bytes;
}

}  // namespace emulator
