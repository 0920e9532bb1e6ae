// Runs a grid one block at a time. Each warp runs as far as it can before the next one starts,
// and each lane likewise: the schedule that is hardest on a missing barrier.

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "emulator.h"
#include "fiber.h"

namespace emulator {

int running_rank;

// The writable side of CUDA's built-in variables.
uint3 running_thread asm("threadIdx"), running_block asm("blockIdx");
uint3 block_shape asm("blockDim"), grid_shape asm("gridDim");

namespace {

enum class State { kReady, kAtCollective, kAtBarrier, kExited };

struct Thread {
  Continuation continuation;
  bool started;
  State state;
  uint3 index;
  // What it waits for, what it brings, and what it takes away.
  Site site;
  Collective kind;
  unsigned mask;
  int source;
  uint64_t value, result;
  const void* code;
};

enum Order { kForward, kBackward, kShuffled, kOrders };

Thread threads[kMaxThreads];
Continuation scheduler;
const Launch* running_launch;
std::string fault;
uint64_t launches;
std::minstd_rand generator;

std::string describe(const std::string& message, int rank, const void* code) {
  const uint3 thread = threads[rank].index, block = running_block;
  return format("%s [thread (%u,%u,%u), block (%u,%u,%u), code %p]", message.c_str(), thread.x,
                thread.y, thread.z, block.x, block.y, block.z, code);
}

[[noreturn]] void fail(int rank, const std::string& message) {
  throw Fault{describe(message, rank, threads[rank].code)};
}

uint64_t wait(State state) {
  Thread& self = threads[running_rank];
  self.state = state;
  switch_to(self.continuation, scheduler);
  return self.result;
}

void thread_main() {
  for (;;) {
    running_launch->run_thread(running_launch->closure);
    wait(State::kExited);
  }
}

void resume(int rank) {
  Thread& thread = threads[running_rank = rank];
  running_thread = thread.index;
  if (std::exchange(thread.started, true)) {
    switch_to(scheduler, thread.continuation);
  } else {
    start_fiber(scheduler, rank, thread_main);
  }
  if (!fault.empty()) throw Fault{std::exchange(fault, {})};
}

// Visits 0..count-1 once each without a table, since a grid may have billions of blocks.
class Tour {
 public:
  Tour(Order order, int64_t count) : count_(count) {
    if (order == kBackward) step_ = count - 1;
    if (order == kForward) position_ = count - 1;
    if (order == kShuffled) {
      position_ = generator() % count;
      do step_ = generator() % count;
      while (std::gcd(step_, count) != 1);
    }
  }
  int64_t next() {
    position_ += step_;
    if (position_ >= count_) position_ -= count_;
    return position_;
  }

 private:
  int64_t count_, position_ = 0, step_ = 1;
};

int first_lane(unsigned lanes) { return __builtin_ctz(lanes); }

// Gives each lane of `group` its result.
void complete_collective(int warp, unsigned group) {
  Thread* lanes = threads + warp * kWarpSize;
  const Thread& leader = lanes[first_lane(group)];
  unsigned ballot = 0;
  if (leader.kind == Collective::kSync) order_lanes(warp, group);
  if (leader.kind == Collective::kBallot) {
    for (unsigned rest = group; rest; rest &= rest - 1) {
      ballot |= lanes[first_lane(rest)].value << first_lane(rest);
    }
  }
  for (unsigned rest = group; rest; rest &= rest - 1) {
    Thread& lane = lanes[first_lane(rest)];
    if (!(group >> lane.source & 1)) {
      fail(&lane - threads, format("wrong warp mask: a shuffle with mask 0x%08x reads lane %d, "
                                   "which takes no part",
                                   lane.mask, lane.source));
    }
    lane.result = leader.kind == Collective::kBallot ? ballot : lanes[lane.source].value;
    lane.state = State::kReady;
  }
}

// Completes each collective that every live lane of its mask has reached. Returns those lanes.
unsigned complete_collectives(int warp, unsigned waiting, unsigned live) {
  const Thread* lanes = threads + warp * kWarpSize;
  unsigned released = 0;
  for (unsigned unseen = waiting; unseen;) {
    const Thread& leader = lanes[first_lane(unseen)];
    unsigned group = 0;
    for (unsigned rest = leader.mask & unseen; rest; rest &= rest - 1) {
      const Thread& lane = lanes[first_lane(rest)];
      if (lane.mask == leader.mask && lane.kind == leader.kind) group |= rest & -rest;
    }
    unseen &= ~group;
    if (group != (leader.mask & live)) continue;
    complete_collective(warp, group);
    released |= group;
  }
  return released;
}

// Runs until each lane has exited or is at a block barrier.
void run_warp(int warp, int lane_count, Order order) {
  unsigned live = ~0u >> (kWarpSize - lane_count), ready = live, waiting = 0;
  Tour tour(order, kWarpSize);
  while (ready) {
    for (int visit = 0; visit < kWarpSize; ++visit) {
      const int lane = tour.next(), rank = warp * kWarpSize + lane;
      if (!(ready >> lane & 1)) continue;
      resume(rank);
      if (threads[rank].state == State::kAtCollective) waiting |= 1u << lane;
      if (threads[rank].state == State::kExited) live &= ~(1u << lane);
    }
    ready = complete_collectives(warp, waiting, live);
    waiting &= ~ready;
  }
  if (waiting) {
    const int rank = warp * kWarpSize + first_lane(waiting);
    fail(rank, format("wrong warp mask: not every lane of 0x%08x makes the same call with the "
                      "same mask",
                      threads[rank].mask));
  }
}

// False once every thread has exited.
bool release_barrier(int count) {
  const Thread* first = std::find_if(threads, threads + count, [](const Thread& thread) {
    return thread.state == State::kAtBarrier;
  });
  if (first == threads + count) return false;
  const Site site = first->site;
  uint64_t holding = 0;
  for (int rank = 0; rank < count; ++rank) {
    const Thread& thread = threads[rank];
    const bool exited = thread.state == State::kExited;
    if (exited || thread.site.line != site.line ||
        (thread.site.file != site.file && strcmp(thread.site.file, site.file) != 0)) {
      fail(first - threads, format("divergent barrier at %s:%d: thread %d %s", site.file, site.line,
                                   rank, exited ? "has exited" : "waits at another"));
    }
    holding += thread.value;
  }
  for (int rank = 0; rank < count; ++rank) threads[rank].result = holding;
  order_block();
  return true;
}

int64_t volume(dim3 shape) { return int64_t(shape.x) * shape.y * shape.z; }

uint3 unravel(int64_t rank, dim3 shape) {
  return {unsigned(rank % shape.x), unsigned(rank / shape.x % shape.y),
          unsigned(rank / shape.x / shape.y)};
}

void run_block(int count, Order order) {
  begin_block_memory(running_launch->config.dynamicSmemBytes);
  const int warps = (count + kWarpSize - 1) / kWarpSize;
  do {
    Tour tour(order, warps);
    for (int visit = 0; visit < warps; ++visit) {
      const int warp = tour.next();
      run_warp(warp, std::min(kWarpSize, count - warp * kWarpSize), order);
    }
  } while (release_barrier(count));
}

int source_lane(Collective kind, int self, int lane, int width) {
  const int first = self & -width, last = first + width - 1;
  switch (kind) {
    case Collective::kIndex:
      return first + (lane & (width - 1));
    case Collective::kUp:
      return self - lane >= first ? self - lane : self;
    case Collective::kDown:
      return self + lane <= last ? self + lane : self;
    case Collective::kXor:
      return (self ^ lane) <= last ? self ^ lane : self;
    default:
      return self;
  }
}

}  // namespace

void run_grid(const Launch& launch) {
  running_launch = &launch;
  const dim3 grid = launch.config.gridDim, block = launch.config.blockDim;
  grid_shape = {grid.x, grid.y, grid.z};
  block_shape = {block.x, block.y, block.z};
  const int count = volume(block);
  for (int rank = 0; rank < count; ++rank) threads[rank].index = unravel(rank, block);
  // The rotation slips, so that it cannot fall into step with an op of three launches.
  const Order order = Order((launches + launches / kOrders) % kOrders);
  ++launches;
  Tour tour(order, volume(grid));
  try {
    for (int64_t visit = 0; visit < volume(grid); ++visit) {
      running_block = unravel(tour.next(), grid);
      run_block(count, order);
    }
  } catch (const Fault&) {
    for (Thread& thread : threads) thread.started = false;
    throw;
  }
}

void thread_fault(const std::string& message, const void* code) {
  fault = describe(message, running_rank, code);
  jump(scheduler);
}

void trap() { thread_fault("the kernel trapped", __builtin_return_address(0)); }

BarrierCount block_barrier(Site site, bool predicate) {
  Thread& self = threads[running_rank];
  self.site = site;
  self.value = predicate;
  self.code = __builtin_return_address(0);
  return {int(wait(State::kAtBarrier)), int(volume(running_launch->config.blockDim))};
}

uint64_t warp_collective(Collective kind, unsigned mask, uint64_t value, int lane, int width) {
  Thread& self = threads[running_rank];
  const int own_lane = running_rank % kWarpSize;
  self.code = __builtin_return_address(0);
  if (!(mask >> own_lane & 1)) {
    thread_fault(format("wrong warp mask: 0x%08x leaves out the calling lane", mask), self.code);
  }
  if (width < 1 || width > kWarpSize || (width & (width - 1))) {
    thread_fault(format("shuffle width %d is not a power of two up to 32", width), self.code);
  }
  self.kind = kind;
  self.mask = mask;
  self.value = value;
  self.source = source_lane(kind, own_lane, lane & (kWarpSize - 1), width);
  return wait(State::kAtCollective);
}

// From here on, the order of each launch is a function of the seed.
EMULATOR_EXPORT void emulator_seed(uint32_t seed) {
  launches = seed;
  generator.seed(seed);
}

}  // namespace emulator
