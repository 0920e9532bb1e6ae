// Checks every access a kernel makes. Kernels are compiled with the compiler's thread and alignment
// sanitizers, which call a hook at each one; the hooks here take the place of the sanitizers' own.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "emulated_device.h"
#include "emulator.h"
#include "fiber.h"

// From the linker: the library's code and constants lie between these.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[];

namespace emulator {
namespace {

struct Buffer {
  uintptr_t begin, end;
  bool writable;

  bool holds(uintptr_t address, size_t bytes) const {
    return address >= begin && address < end && bytes <= end - address;
  }
};

thread_local std::vector<Buffer> granted;

// The buffer last hit in each page, for reads and for writes.
constexpr size_t kCachedPages = 256;
Buffer recent[2][kCachedPages];

const Buffer* find_buffer(uintptr_t address, size_t bytes, bool write) {
  for (const Buffer& buffer : granted) {
    if (buffer.holds(address, bytes) && (buffer.writable || !write)) return &buffer;
  }
  return nullptr;
}

std::string explain(uintptr_t address, size_t bytes, bool write) {
  if (find_buffer(address, bytes, false)) return "write to a read-only input";
  const auto distance = [&](const Buffer& buffer) {
    return address < buffer.begin ? buffer.begin - address
                                  : address - std::min(address, buffer.end);
  };
  const auto nearest = std::min_element(
      granted.begin(), granted.end(), [&](auto& a, auto& b) { return distance(a) < distance(b); });
  const std::string what = format("out of bounds: %zu-byte %s", bytes, write ? "write" : "read");
  if (nearest == granted.end() || distance(*nearest) > (1 << 20)) {
    return what + format(" at %p, far from any buffer of this call", (void*)address);
  }
  return what + format(" at offset %td of a buffer of %zu bytes", address - nearest->begin,
                       nearest->end - nearest->begin);
}

Buffer& cached(uintptr_t address, bool write) {
  return recent[write][(address >> 12) % kCachedPages];
}

[[gnu::noinline]] void check_slowly(uintptr_t address, size_t bytes, Access access,
                                    const void* code) {
  const bool write = access != Access::kRead;
  if (check_shared(address, bytes, access, code)) return;
  const Buffer constants = {uintptr_t(__ehdr_start), uintptr_t(__bss_start), false};
  if (!write && constants.holds(address, bytes)) return;
  const Buffer* buffer = find_buffer(address, bytes, write);
  if (!buffer) thread_fault(explain(address, bytes, write), code);
  cached(address, write) = *buffer;
}

// Launchers share the kernels' files, so their accesses come here too.
[[gnu::always_inline]] inline bool on_device() {
  return on_fiber_stack(__builtin_frame_address(0));
}

[[gnu::always_inline]] inline void check(const void* pointer, size_t bytes, Access access) {
  const auto address = uintptr_t(pointer);
  if (on_fiber_stack(pointer) || !on_device()) return;
  if (cached(address, access != Access::kRead).holds(address, bytes)) return;
  check_slowly(address, bytes, access, __builtin_return_address(0));
}

}  // namespace

void grant_buffer(const void* address, size_t bytes, bool writable) {
  granted.push_back({uintptr_t(address), uintptr_t(address) + bytes, writable});
}

void revoke_buffers() { granted.clear(); }

void begin_launch_memory() { std::fill_n(&recent[0][0], 2 * kCachedPages, Buffer{}); }

bool is_writable(const void* address, size_t bytes) {
  return find_buffer(uintptr_t(address), bytes, true);
}

void check_atomic(const void* address, size_t bytes) { check(address, bytes, Access::kAtomic); }

#define ACCESS_HOOKS(bytes)                                                        \
  void __tsan_read##bytes(void* address) { check(address, bytes, Access::kRead); } \
  void __tsan_write##bytes(void* address) { check(address, bytes, Access::kWrite); }

extern "C" {
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
void __tsan_read_range(void* address, long bytes) { check(address, bytes, Access::kRead); }
void __tsan_write_range(void* address, long bytes) { check(address, bytes, Access::kWrite); }

// Reached only by host code: start-up, constructors, and the guard of a static variable.
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
unsigned char __tsan_atomic8_load(const volatile void* guard, int) {
  return __atomic_load_n(static_cast<const volatile unsigned char*>(guard), __ATOMIC_ACQUIRE);
}

void __ubsan_handle_type_mismatch_v1_abort(void* data, void* address) {
  struct Mismatch {
    const char* file;
    unsigned line, column;
    const void* type;
    unsigned char log_alignment;
  };
  const auto& mismatch = *static_cast<const Mismatch*>(data);
  const std::string message =
      format("misaligned access at %s:%u: %p is not a multiple of %d", mismatch.file, mismatch.line,
             address, 1 << mismatch.log_alignment);
  if (on_device()) thread_fault(message, __builtin_return_address(0));
  fprintf(stderr, "in a launcher: %s\n", message.c_str());
  abort();
}
}

}  // namespace emulator
