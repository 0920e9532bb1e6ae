// Shows the results of the shared device code, and of the intrinsics beneath it, to the tests.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "kernel.h"

namespace fusezoo::cuda {
namespace {

constexpr int kBlock = 1024;

// Twice over, to show that one call may follow another.
template <int Threads>
__global__ void sum(const float* in, float* out) {
  const int64_t index = int64_t(blockIdx.x) * kBlock + thread_rank();
  block_reduce<Threads>(Sums<float, 2>{}, Sum{});
  Sums<float, 2> sums = block_reduce<Threads>(Sums<float, 2>{{in[index], 1}}, Sum{});
  out[index] = sums[0] / sums[1];
}

template <int Threads>
__global__ void maximum(const float* in, float* out) {
  const int64_t index = int64_t(blockIdx.x) * kBlock + thread_rank();
  out[index] = block_reduce<Threads>(double(in[index]), Max{});
}

template <int Threads = 1>
void reduce(Context& context, const PlantedArgs& args, bool mean) {
  if constexpr (Threads < kBlock) {
    if (args.knob > Threads) return reduce<2 * Threads>(context, args, mean);
  }
  launch(context, mean ? sum<Threads> : maximum<Threads>, args.count / kBlock, {16, 8, 8}, 0,
         args.input, args.output);
}

// Eight lanes wide, so that each shuffle meets the edge of its segment.
__global__ void collective(const float* in, float* out, int which) {
  const float value = in[threadIdx.x];
  float& result = out[threadIdx.x];
  if (which == 0) result = __shfl_sync(kFullWarp, value, 11, 8);
  if (which == 1) result = __shfl_up_sync(kFullWarp, value, 3, 8);
  if (which == 2) result = __shfl_down_sync(kFullWarp, value, 3, 8);
  if (which == 3) result = __shfl_xor_sync(kFullWarp, value, 9, 8);
  if (which == 4)
    result = __ballot_sync(group_mask<8>(), int(value) % 3 == 0) >> threadIdx.x % 32 / 8 * 8;
  if (which == 5) result = __syncthreads_count(value < 40);
}

template <class Wide, class Narrow>
__global__ void round_trip(const Wide* in, Wide* out) {
  const int64_t index = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  out[index] = convert<Wide>(convert<Narrow>(in[index]));
}

template <class Narrow>
void round_through(Context& context, const PlantedArgs& args) {
  const int64_t blocks = args.count / kBlock;
  if (args.knob == sizeof(float)) {
    return launch(context, round_trip<float, Narrow>, blocks, kBlock, 0, args.input, args.output);
  }
  launch(context, round_trip<double, Narrow>, blocks, kBlock, 0,
         reinterpret_cast<const double*>(args.input), reinterpret_cast<double*>(args.output));
}

}  // namespace

void primitive(Context& context, const PlantedArgs& args) {
  const std::string name = args.name;
  if (name == "mean" || name == "max") return reduce(context, args, name == "mean");
  if (name == "float16") return round_through<Half>(context, args);
  if (name == "bfloat16") return round_through<BFloat16>(context, args);
  launch(context, collective, 1, args.count, 0, args.input, args.output, args.knob);
}

}  // namespace fusezoo::cuda
