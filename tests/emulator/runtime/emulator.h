// What the parts of the runtime, and the emulator's target.h, share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#define EMULATOR_EXPORT extern "C" __attribute__((visibility("default")))

namespace emulator {

struct Launch;

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10;

struct Fault {
  std::string message;
};

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));

// launch.cpp

// The stream that stands for torch's current one. A launch on any other is a fault.
void* current_stream();

// scheduler.cpp

// Throws a Fault if any thread meets one.
void run_grid(const Launch& launch);
// The rank in its block of the thread that is running.
extern int running_rank;
// Ends the launch from inside a thread. `code` is an address in the kernel, for the report.
[[noreturn]] void thread_fault(const std::string& message, const void* code);

// memory.cpp

// Makes a buffer device memory for the launches of the calling host thread.
void grant_buffer(const void* address, size_t bytes, bool writable);
void revoke_buffers();
void begin_launch_memory();
bool is_writable(const void* address, size_t bytes);

// shared_memory.cpp

void begin_block_memory(size_t dynamic_bytes);
void order_block();
void order_lanes(int warp, unsigned mask);
enum class Access { kRead, kWrite, kAtomic };
// False if the address is nowhere near shared memory.
bool check_shared(uintptr_t address, size_t bytes, Access access, const void* code);

}  // namespace emulator
