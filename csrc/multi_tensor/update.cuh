// A whole CUDA kernel for an optimizer, given its Step.
#pragma once

#include "cuda/scalar.cuh"
#include "multi_tensor/count.cuh"
#include "multi_tensor/step.h"
#include "multi_tensor/tables.cuh"

namespace fusezoo::cuda {

__device__ __forceinline__ float square_root(float value) { return sqrtf(value); }
__device__ __forceinline__ double square_root(double value) { return sqrt(value); }

// What a thread takes: kPacks packs, each 16 bytes of `Unit`. With one state that is 2,048 elements
// a block (1,024 of float64), and 490 blocks on a model of a million. Several states leave
// registers for one pack of each.
template <class Rule, class P, class S>
struct Share {
  using Unit = std::conditional_t<Rule::kStates == 1, P, S>;
  static constexpr int kPacks = Rule::kStates == 1 && sizeof(P) > 2 ? 2 : 1;
};

template <class Step, class P, class G, class S, class Rule, class Part>
__device__ __forceinline__ void update_chunk(const Preparation& preparation, const Rule& rule,
                                             const UpdateTensor<Rule>& tensor, Part chunk) {
  using C = ComputeType<P>;
  constexpr int kPacks = Share<Rule, P, S>::kPacks, kStates = Rule::kStates;
  constexpr int kPack = kPackSize<typename Share<Rule, P, S>::Unit>;
  constexpr bool kIsStochastic = kRoundsStochastically<Rule, S>;
  using Values = Pack<C, kPack>;
  P* const param = static_cast<P*>(tensor.param);
  const G* const grad = static_cast<const G*>(tensor.grad);
  float* const master = sizeof(P) == 2 && !kIsStochastic ? tensor.master : nullptr;
  const bool follow_params = preparation.follow_params;

  // Every load is issued before the first store, which the compiler could not move them past.
  Values weights[kPacks], grads[kPacks], states[kPacks][kStates] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    grads[pack] = convert<C>(chunk.load(grad, pack));
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      const S* const state = static_cast<const S*>(tensor.states[k]);
      if (state) states[pack][k] = convert<C>(chunk.load(state, pack));
    }
    if (!master || follow_params) weights[pack] = convert<C>(chunk.load(param, pack));
    if (master) {
      const Values precise = convert<C>(chunk.load(master, pack));
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (!follow_params || convert<C>(convert<P>(precise[i])) == weights[pack][i]) {
          weights[pack][i] = precise[i];
        }
      }
    }
  }

  // Double division is slow on most GPUs, so one thread does it, while the loads are in flight.
  __shared__ C shared_factor;
  if (threadIdx.x == 0) shared_factor = grad_factor<C>(preparation);
  __syncthreads();
  const C factor = shared_factor;

  // Not shared too: that takes float32 past 64 registers, and a block off each multiprocessor.
  const Step step = Step::of(rule, tensor);
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    Pack<P, kPack> new_weights;
    Pack<S, kPack> new_states[kStates];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const auto rounded = [&](auto type, C value, int number) {
        if constexpr (kIsStochastic) {
          const uint32_t index = chunk.start + chunk.position(pack) + i;
          const uint32_t drawn = draw(scrambled(tensor.own.tally->noise_key + index), number);
          return BFloat16{uint16_t(rounded_stochastically(__float_as_uint(value), drawn))};
        } else {
          return convert<decltype(type)>(value);
        }
      };
      C values[kStates];
#pragma unroll
      for (int k = 0; k < kStates; ++k) values[k] = states[pack][k][i];
      step.apply(weights[pack][i], values, grads[pack][i] * factor);
#pragma unroll
      for (int k = 0; k < kStates; ++k) new_states[k][i] = rounded(S{}, values[k], k + 1);
      new_weights[i] = rounded(P{}, weights[pack][i], 0);
    }
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      if (tensor.states[k]) chunk.store(static_cast<S*>(tensor.states[k]), pack, new_states[k]);
    }
    if (master) chunk.store(master, pack, weights[pack]);
    chunk.store(param, pack, new_weights);
  }
}

// Four blocks fit on a multiprocessor, at 64 registers a thread.
template <class Step, class P, class G, class S, class Rule>
__global__ void __launch_bounds__(kChunkThreads, sizeof(P) < 8 ? 4 : 1)
    update_kernel(const Table<UpdateTensor<Rule>> table, const Preparation preparation,
                  const Rule rule) {
  static_assert(sizeof(table) + sizeof(preparation) + sizeof(rule) <= 4096);
  if (is_skipped(preparation)) return;
  const int owner = table.owner_of_this_block();
  const UpdateTensor<Rule> tensor = table.entries[owner];
  bool aligned = all_aligned(tensor.param, tensor.grad, tensor.master);
#pragma unroll
  for (int k = 0; k < Rule::kStates; ++k) aligned &= all_aligned(tensor.states[k]);
  with_chunk<typename Share<Rule, P, S>::Unit, Share<Rule, P, S>::kPacks>(
      blockIdx.x - table.first_block[owner], tensor.count, aligned,
      [&](auto chunk) { update_chunk<Step, P, G, S>(preparation, rule, tensor, chunk); });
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
      using Each = Share<Rule, P, decltype(state)>;
      const auto kernel =
          update_kernel<Step<ComputeType<P>>, P, decltype(grad), decltype(state), Rule>;
      const auto start = [&](const Table<Entry>& table, int64_t blocks) {
        launch(context, kernel, blocks, kChunkThreads, 0, table, args.preparation, args.rule);
      };
      for_each_table<Entry>(args.slot_count, kChunkSize<typename Each::Unit, Each::kPacks>,
                            entry_at, start);
    });
  }
}

}  // namespace fusezoo::cuda
