// A whole CPU kernel for an optimizer, given its Step.
#pragma once

#include "cpu/memory.h"
#include "multi_tensor/concatenation.h"
#include "multi_tensor/step.h"

namespace fusezoo::FUSEZOO_TARGET {

template <class V, class = LaneOf<V>>
FUSEZOO_INLINE V square_root(V value) {
#if defined(__AVX512F__)
  if constexpr (sizeof(value[0]) == 4) return _mm512_sqrt_ps(value);
  if constexpr (sizeof(value[0]) == 8) return _mm512_sqrt_pd(value);
#elif defined(__AVX2__)
  if constexpr (sizeof(value[0]) == 4) return _mm256_sqrt_ps(value);
  if constexpr (sizeof(value[0]) == 8) return _mm256_sqrt_pd(value);
#else
  for (int lane = 0; lane < kLanes<LaneOf<V>>; ++lane) value[lane] = __builtin_sqrt(value[lane]);
  return value;
#endif
}

// On AVX2 a shorter way ahead than prefetch_ahead's: with this many streams, that is slower on Zen
// 3 than no prefetch at all.
FUSEZOO_INLINE void prefetch_stream(const void* now) {
  constexpr uintptr_t kBytesAhead = kVectorBytes == 32 ? 512 : 2048;
  prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(now) + kBytesAhead));
}

template <class Lanes>
FUSEZOO_INLINE void store_stochastically(BFloat16* target, Vec<float> value, Words drawn,
                                         Lanes lanes) {
  const Words rounded = rounded_stochastically((Words)value, magnitude(value), drawn);
#if defined(__AVX512F__)
  store_raw(target, (Shorts)_mm512_cvtepi32_epi16((__m512i)rounded), lanes);
#else
  store_raw(target, narrow(rounded), lanes);
#endif
}

template <template <class> class Step, class P, class G, class S, class Rule>
void update_range(const UpdateArgs<Rule>& args, const UpdateTensor<Rule>& tensor, int64_t offset,
                  int64_t count) {
  using C = ComputeType<P>;
  constexpr int kStates = Rule::kStates;
  constexpr bool kIsStochastic = kRoundsStochastically<Rule, S>;
  const Step<C> step = Step<C>::of(args.rule, tensor);
  const C factor = grad_factor<C>(args.preparation);
  const bool follow_params = args.preparation.follow_params;
  P* const param = static_cast<P*>(tensor.param) + offset;
  const G* const grad = static_cast<const G*>(tensor.grad) + offset;
  float* const master = !kIsStochastic && tensor.master ? tensor.master + offset : nullptr;
  S* states[kStates];
  for (int k = 0; k < kStates; ++k) {
    states[k] = tensor.states[k] ? static_cast<S*>(tensor.states[k]) + offset : nullptr;
  }
  Words keys{};
  if constexpr (kIsStochastic) {
    keys = (Words)lane_numbers<float>() + (tensor.own.tally->noise_key + uint32_t(offset));
  }

  for_each_vector<C>(count, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
    const Words random = scrambled(keys);
    keys += kLanes<C>;
    prefetch_stream(param + i);
    prefetch_stream(grad + i);
    Vec<C> weight = load<C>(param + i, lanes), values[kStates] = {};
    if constexpr (sizeof(P) == 2) {
      if (master) {
        prefetch_stream(master + i);
        const Vec<C> precise = load<C>(master + i, lanes);
        if (follow_params) {
          weight = decode(encode(precise, P{}), P{}) == weight ? precise : weight;
        } else {
          weight = precise;
        }
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < kStates; ++k) {
      if (!states[k]) continue;
      prefetch_stream(states[k] + i);
      values[k] = load<C>(states[k] + i, lanes);
    }
    step.apply(weight, values, load<C>(grad + i, lanes) * factor);
    const auto write = [&](auto* target, Vec<C> value, int number) FUSEZOO_LAMBDA {
      if constexpr (kIsStochastic) {
        store_stochastically(target, value, draw(random, number), lanes);
      } else {
        store(target, value, lanes);
      }
    };
#pragma GCC unroll 4
    for (int k = 0; k < kStates; ++k) {
      if (states[k]) write(states[k] + i, values[k], k + 1);
    }
    if constexpr (sizeof(P) == 2) {
      if (master) store(master + i, weight, lanes);
    }
    write(param + i, weight, 0);
  });
}

template <template <class> class Step, class Rule>
void update_tensors(Context& context, const UpdateArgs<Rule>& args) {
  if (is_skipped(args.preparation)) return;
  if constexpr (kCountsSteps<Rule>) {
    for (int64_t index = 0; index < args.counter_count; ++index) {
      args.tallies[index] = count_step<Step<double>>(args.rule, args.counters[index]);
    }
  }
  const Concatenation all(context, args.slot_count,
                          [&](int64_t index) { return args.slots[index].tensor.count; });
  parallel_for(all.blocks(), kGrainBlocks, [&](int64_t begin, int64_t end) {
    all.visit(begin, end, [&](int64_t index, int64_t offset, int64_t count) {
      const UpdateSlot<Rule>& slot = args.slots[index];
      dispatch_update<Rule>(slot.dtypes, [&](auto param, auto grad, auto state) {
        update_range<Step, decltype(param), decltype(grad), decltype(state)>(args, slot.tensor,
                                                                             offset, count);
      });
    });
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
