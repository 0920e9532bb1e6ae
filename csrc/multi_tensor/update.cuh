// A whole CUDA kernel for an optimizer, given its Step.
#pragma once

#include "cuda/scalar.cuh"
#include "multi_tensor/count.cuh"
#include "multi_tensor/step.h"
#include "multi_tensor/tables.cuh"

namespace fusezoo::cuda {

__device__ __forceinline__ float square_root(float value) { return sqrtf(value); }
__device__ __forceinline__ double square_root(double value) { return sqrt(value); }

// What a thread takes: kPacks packs of kPack elements. With one state that is 2,048 elements
// a block (1,024 of float64), and 490 blocks on a model of a million. Several states leave
// registers for 16 bytes of each.
template <class Rule, class P, class S>
struct Share {
  static constexpr int kPack = kPackSize<std::conditional_t<Rule::kStates == 1, P, S>>;
  static constexpr int kPacks = Rule::kStates == 1 && sizeof(P) > 2 ? 2 : 1;
  static constexpr int kChunk = kChunkThreads * kPack * kPacks;
};

// Double division is slow on most GPUs, so one thread does it for its block.
template <class C>
__device__ __forceinline__ C shared_grad_factor(const Preparation& preparation) {
  __shared__ C factor;
  if (threadIdx.x == 0) factor = grad_factor<C>(preparation);
  __syncthreads();
  return factor;
}

// N elements of each of a parameter's tensors. They stay as they are stored until their turn comes,
// which in 16 bits takes half the registers.
template <class P, class G, class S, class Rule, int N>
struct Elements {
  using C = ComputeType<P>;
  static constexpr int kStates = Rule::kStates;
  static constexpr bool kIsStochastic = kRoundsStochastically<Rule, S>;
  static constexpr bool kMayHaveMaster = sizeof(P) == 2 && !kIsStochastic;

  __device__ __forceinline__ void load(const UpdateTensor<Rule>& tensor, int64_t at,
                                       bool follow_params) {
    const bool has_master = kMayHaveMaster && tensor.master;
    grads = load_pack<N>(static_cast<const G*>(tensor.grad) + at);
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      if (tensor.states[k]) states[k] = load_pack<N>(static_cast<const S*>(tensor.states[k]) + at);
    }
    if (!has_master || follow_params)
      params = load_pack<N>(static_cast<const P*>(tensor.param) + at);
    if (has_master) masters = load_pack<N>(tensor.master + at);
  }

  template <class Step>
  __device__ __forceinline__ void update(const UpdateTensor<Rule>& tensor, int64_t at,
                                         bool follow_params, const Step& step, C factor) {
    const bool has_master = kMayHaveMaster && tensor.master;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      C weight = convert<C>(params[i]), values[kStates];
      if (has_master && (!follow_params || convert<C>(convert<P>(masters[i])) == weight)) {
        weight = masters[i];
      }
#pragma unroll
      for (int k = 0; k < kStates; ++k) values[k] = convert<C>(states[k][i]);
      step.apply(weight, values, convert<C>(grads[i]) * factor);
#pragma unroll
      for (int k = 0; k < kStates; ++k) states[k][i] = rounded<S>(values[k], tensor, at + i, k + 1);
      params[i] = rounded<P>(weight, tensor, at + i, 0);
      masters[i] = weight;
    }
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      if (tensor.states[k]) store_pack(static_cast<S*>(tensor.states[k]) + at, states[k]);
    }
    if (has_master) store_pack(tensor.master + at, masters);
    store_pack(static_cast<P*>(tensor.param) + at, params);
  }

  template <class T>
  static __device__ __forceinline__ T rounded(C value, const UpdateTensor<Rule>& tensor,
                                              uint32_t index, int number) {
    if constexpr (kIsStochastic) {
      const uint32_t drawn = draw(scrambled(tensor.own.tally->noise_key + index), number);
      return {uint16_t(rounded_stochastically(__float_as_uint(value), magnitude(value), drawn))};
    } else {
      return convert<T>(value);
    }
  }

  Pack<P, N> params{};
  Pack<G, N> grads;
  Pack<S, N> states[kStates]{};
  Pack<float, N> masters{};
};

// Four blocks fit on a multiprocessor, at 64 registers a thread.
template <class Step, class P, class G, class S, class Rule>
__global__ void __launch_bounds__(kChunkThreads, sizeof(P) < 8 ? 4 : 1)
    update_kernel(const Table<UpdateTensor<Rule>> table, const Preparation preparation,
                  const Rule rule) {
  static_assert(sizeof(table) + sizeof(preparation) + sizeof(rule) <= 4096);
  using Each = Share<Rule, P, S>;
  if (is_skipped(preparation)) return;
  const int owner = table.owner_of_this_block();
  const UpdateTensor<Rule>& tensor = table.entries[owner];  // a copy would not fit in the registers
  const int64_t start = int64_t{blockIdx.x - table.first_block[owner]} * Each::kChunk;
  bool aligned = all_aligned(tensor.param, tensor.grad, tensor.master);
#pragma unroll
  for (int k = 0; k < Rule::kStates; ++k) aligned &= all_aligned(tensor.states[k]);

  // The same branch for a whole block. Every load is issued before the first store, which the
  // compiler could not move it past, and is in flight while the factor is worked out.
  if (aligned && tensor.count - start >= Each::kChunk) {
    const auto at = [&](int pack) {
      return start + (pack * kChunkThreads + threadIdx.x) * Each::kPack;
    };
    Elements<P, G, S, Rule, Each::kPack> packs[Each::kPacks];
#pragma unroll
    for (int pack = 0; pack < Each::kPacks; ++pack) {
      packs[pack].load(tensor, at(pack), preparation.follow_params);
    }
    const auto factor = shared_grad_factor<ComputeType<P>>(preparation);
    const Step step = Step::of(rule, tensor);
#pragma unroll
    for (int pack = 0; pack < Each::kPacks; ++pack) {
      packs[pack].update(tensor, at(pack), preparation.follow_params, step, factor);
    }
    return;
  }
  const auto factor = shared_grad_factor<ComputeType<P>>(preparation);
  const Step step = Step::of(rule, tensor);
  const int size = static_cast<int>(lesser(tensor.count - start, Each::kChunk));
#pragma unroll 1
  for (int index = threadIdx.x; index < size; index += kChunkThreads) {
    Elements<P, G, S, Rule, 1> one;
    one.load(tensor, start + index, preparation.follow_params);
    one.update(tensor, start + index, preparation.follow_params, step, factor);
  }
}

inline int key_of(UpdateDTypes dtypes) {
  return int(dtypes.param) * 4 + (dtypes.grad != dtypes.param) * 2 + (dtypes.state != dtypes.param);
}

template <template <class> class Step, class Rule>
void update_tensors(Context& context, const UpdateArgs<Rule>& args) {
  using Entry = UpdateTensor<Rule>;
  if constexpr (kCountsSteps<Rule>) count_steps<Step<double>>(context, args);
  uint32_t launched = 0;  // a bit for each combination of dtypes
  for (int64_t first = 0; first < args.slot_count; ++first) {
    const int key = key_of(args.slots[first].dtypes);
    if (launched >> key & 1) continue;
    launched |= 1u << key;
    const auto entry_at = [&](int64_t index) {
      return key_of(args.slots[index].dtypes) == key ? &args.slots[index].tensor : nullptr;
    };
    dispatch_update<Rule>(args.slots[first].dtypes, [&](auto param, auto grad, auto state) {
      using P = decltype(param);
      const auto kernel =
          update_kernel<Step<ComputeType<P>>, P, decltype(grad), decltype(state), Rule>;
      const auto start = [&](const Table<Entry>& table, int64_t blocks) {
        launch(context, kernel, blocks, kChunkThreads, 0, table, args.preparation, args.rule);
      };
      for_each_table<Entry>(args.slot_count, Share<Rule, P, decltype(state)>::kChunk, entry_at,
                            start);
    });
  }
}

}  // namespace fusezoo::cuda
