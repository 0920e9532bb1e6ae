// Each kernel copies its input, of 128 elements, unless `wrong` turns its fault on.
#include <map>

#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "kernel.h"

namespace fusezoo::cuda {
namespace {

constexpr int kThreads = 128;
using Planted = void (*)(const float*, float*, bool);
#define PLANTED(name) __global__ void name(const float* in, float* out, bool wrong)
#define RANK int(threadIdx.x)

PLANTED(read_past_end) { out[RANK] = in[RANK + wrong]; }
PLANTED(read_before_start) { out[RANK] = in[RANK - wrong]; }
PLANTED(write_past_end) { out[RANK + wrong] = in[RANK]; }
PLANTED(write_to_input) { (wrong ? const_cast<float*>(in) : out)[RANK] = in[RANK] + wrong; }
PLANTED(unwritten_output) {
  if (RANK != 77 || !wrong) out[RANK] = in[RANK];
}

PLANTED(pack_past_end) {
  if (RANK < kThreads / 4 + wrong) store_pack(out + 4 * RANK, load_pack<4>(in + 4 * RANK));
}
PLANTED(misaligned_load) {
  out[RANK] = load_pack<4>(in + RANK / 4 * 4 + (wrong && RANK == 5 ? 2 : 0))[RANK % 4];
}
PLANTED(misaligned_store) {
  if (RANK >= kThreads / 4) return;
  store_pack(out + 4 * RANK + (wrong && RANK == 5), load_pack<4>(in + 4 * RANK));
}
// Only one member is used, so the host compiler makes no 16-byte access of it.
PLANTED(misaligned_own_struct) {
  struct __align__(16) Four {
    float values[4];
  };
  const Four four = *reinterpret_cast<const Four*>(in + (wrong ? 1 : 0));
  out[RANK] = RANK == 0 ? four.values[0] : in[RANK];
}

PLANTED(shared_past_end) {
  __shared__ float tile[kThreads], neighbour[kThreads];
  neighbour[RANK] = 0;
  tile[RANK + wrong] = in[RANK];
  __syncthreads();
  out[RANK] = tile[RANK] + neighbour[RANK];
}
PLANTED(dynamic_shared_past_end) {
  float* tile = dynamic_shared<float>();
  tile[RANK + wrong] = in[RANK];
  __syncthreads();
  out[RANK] = tile[RANK];
}
// The sound form runs first, so the memory does hold the right values.
PLANTED(stale_shared) {
  __shared__ float tile[kThreads];
  if (!wrong) tile[RANK] = in[RANK];
  __syncthreads();
  out[RANK] = tile[RANK];
}
PLANTED(no_barrier_before_read) {
  __shared__ float tile[kThreads];
  tile[RANK] = 0;
  __syncthreads();
  tile[RANK ^ 32] = in[RANK ^ 32];
  if (!wrong) __syncthreads();
  out[RANK] = tile[RANK];
}
PLANTED(no_barrier_before_reuse) {
  __shared__ float slot;
  if (RANK == 0) slot = 0;
  __syncthreads();
  out[RANK] = in[RANK] + slot;
  if (!wrong) __syncthreads();
  if (RANK == 0) slot = 1;
}
// Right on a GPU whose warps run in lockstep, which none has done since Volta.
PLANTED(no_syncwarp) {
  __shared__ float tile[kThreads];
  tile[RANK] = 0;
  __syncwarp();
  tile[RANK ^ 1] = in[RANK ^ 1];
  if (!wrong) __syncwarp();
  out[RANK] = tile[RANK];
}
PLANTED(two_writers) {
  __shared__ float slot;
  if (RANK == 0 || (wrong && RANK == 64)) slot = RANK;
  __syncthreads();
  out[RANK] = in[RANK] + slot;
}

PLANTED(exit_before_barrier) {
  out[RANK] = in[RANK];
  if (wrong && RANK >= 96) return;
  __syncthreads();
}
PLANTED(two_barriers) {
  if (wrong && RANK >= 64) {
    __syncthreads();
  } else {
    __syncthreads();
  }
  out[RANK] = in[RANK];
}

PLANTED(mask_without_caller) {
  out[RANK] = __shfl_sync(wrong ? 0xffffu : kFullWarp, in[RANK], RANK % 32);
}
PLANTED(mask_without_source) {
  out[RANK] = __shfl_xor_sync(wrong ? group_mask<16>() : kFullWarp, in[RANK ^ 16], 16);
}
PLANTED(mask_with_absent_lanes) {
  float value = in[RANK];
  if (RANK % 32 < 16) value = __shfl_xor_sync(wrong ? kFullWarp : 0xffffu, in[RANK ^ 1], 1);
  __syncthreads();
  out[RANK] = value;
}
PLANTED(masks_that_differ) {
  out[RANK] = __shfl_xor_sync(wrong && RANK == 0 ? 0x3u : kFullWarp, in[RANK ^ 1], 1);
}
PLANTED(shuffle_from_exited_lane) {
  out[RANK] = in[RANK];
  if (RANK % 32 >= 16) return;
  __shfl_xor_sync(kFullWarp, 0, wrong ? 16 : 8);
}

#define ENTRY(name) {#name, name}
const std::map<std::string, Planted> kPlanted = {ENTRY(read_past_end),
                                                 ENTRY(read_before_start),
                                                 ENTRY(write_past_end),
                                                 ENTRY(write_to_input),
                                                 ENTRY(unwritten_output),
                                                 ENTRY(pack_past_end),
                                                 ENTRY(misaligned_load),
                                                 ENTRY(misaligned_store),
                                                 ENTRY(misaligned_own_struct),
                                                 ENTRY(shared_past_end),
                                                 ENTRY(dynamic_shared_past_end),
                                                 ENTRY(stale_shared),
                                                 ENTRY(no_barrier_before_read),
                                                 ENTRY(no_barrier_before_reuse),
                                                 ENTRY(no_syncwarp),
                                                 ENTRY(two_writers),
                                                 ENTRY(exit_before_barrier),
                                                 ENTRY(two_barriers),
                                                 ENTRY(mask_without_caller),
                                                 ENTRY(mask_without_source),
                                                 ENTRY(mask_with_absent_lanes),
                                                 ENTRY(masks_that_differ),
                                                 ENTRY(shuffle_from_exited_lane)};

// A race on global memory: each element is meant to be one more than the element before.
__global__ void chain(float* out, int stride) {
  const int rank = blockIdx.x * blockDim.x + threadIdx.x;
  if (rank % stride == 0) out[rank / stride] = rank == 0 ? 0 : out[rank / stride - 1] + 1;
}

template <int Bytes>
struct Table {
  char bytes[Bytes];
};

__global__ void idle() {}
__global__ void __launch_bounds__(64) bounded() {}
__global__ void never_launched() {}
template <int Bytes>
__global__ void take_table(Table<Bytes>) {}
__global__ void with_static_shared() {
  __shared__ char tile[1024];
  tile[0] = 0;
  __syncthreads();
  if (tile[0]) __trap();
}

}  // namespace

void planted_fault(Context& context, const PlantedArgs& args) {
  const std::string name = args.name;
  const int64_t knob = args.knob;
  if (name == "lane_chain") return launch(context, chain, 1, 32, 0, args.output, 1);
  if (name == "warp_chain") return launch(context, chain, 1, 1024, 0, args.output, 32);
  if (name == "block_chain") return launch(context, chain, 32, 1, 0, args.output, 1);

  if (name == "grid_x") return launch(context, idle, knob, 1, 0);
  if (name == "grid_y") return launch(context, idle, {1, knob}, 1, 0);
  if (name == "grid_z") return launch(context, idle, {1, 1, knob}, 1, 0);
  if (name == "block_x") return launch(context, idle, 1, knob, 0);
  if (name == "block_y") return launch(context, idle, 1, {32, knob}, 0);
  if (name == "block_z") return launch(context, idle, 1, {1, 1, knob}, 0);
  if (name == "launch_bounds") return launch(context, knob ? bounded : never_launched, 1, knob, 0);
  if (name == "dynamic_shared") return launch(context, idle, 1, 1, knob);
  if (name == "all_shared") return launch(context, with_static_shared, 1, 1, knob);
  if (name == "arguments") {
    if (knob > 4096) return launch(context, take_table<4097>, 1, 1, 0, Table<4097>{});
    return launch(context, take_table<4096>, 1, 1, 0, Table<4096>{});
  }

  const float on_host[kThreads] = {};
  const float* input = name == "host_pointer" && knob ? on_host : args.input;
  if (name == "default_stream" && knob) context.stream = nullptr;
  const auto planted = kPlanted.find(name);
  const bool found = planted != kPlanted.end();
  launch(context, found ? planted->second : read_past_end, 1, kThreads, kThreads * sizeof(float),
         input, args.output, found && knob);
}

}  // namespace fusezoo::cuda
