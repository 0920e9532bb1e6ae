// Several vectors that go through the same arithmetic in step. A long chain of dependent
// operations on one vector leaves the execution units idle; this interleaves several chains.
#pragma once

#include "cpu/memory.h"

namespace fusezoo::FUSEZOO_TARGET {

// On AVX2 four do not fit in the registers, but spilling costs less than waiting.
constexpr int kBundleSize = kVectorBytes >= 32 ? 4 : 2;

template <class C>
struct Bundle {
  Vec<C> parts[kBundleSize];
};

template <class C, class Part>
FUSEZOO_INLINE Bundle<C> bundle_of(const Part& part) {
  Bundle<C> result;
#pragma GCC unroll 4
  for (int k = 0; k < kBundleSize; ++k) result.parts[k] = part(k);
  return result;
}

#define FUSEZOO_BUNDLED(name, parameters, part)                      \
  template <class C, class B = Bundle<C>>                            \
  FUSEZOO_INLINE B name parameters {                                 \
    return bundle_of<C>([&](int k) FUSEZOO_LAMBDA { return part; }); \
  }
FUSEZOO_BUNDLED(operator-, (Bundle<C> a), -a.parts[k])
FUSEZOO_BUNDLED(operator-, (C a, Bundle<C> b), a - b.parts[k])
FUSEZOO_BUNDLED(operator-, (Bundle<C> a, B b), a.parts[k] - b.parts[k])
FUSEZOO_BUNDLED(operator+, (Bundle<C> a, B b), a.parts[k] + b.parts[k])
FUSEZOO_BUNDLED(operator*, (Bundle<C> a, B b), a.parts[k] * b.parts[k])
FUSEZOO_BUNDLED(divide, (Bundle<C> a, B b), divide(a.parts[k], b.parts[k]))
FUSEZOO_BUNDLED(mul_add, (Bundle<C> a, B b, B c), mul_add(a.parts[k], b.parts[k], c.parts[k]))
FUSEZOO_BUNDLED(exact_mul_add, (Bundle<C> a, B b, B c),
                exact_mul_add(a.parts[k], b.parts[k], c.parts[k]))
FUSEZOO_BUNDLED(magnitude, (Bundle<C> a), magnitude(a.parts[k]))
FUSEZOO_BUNDLED(low_bits_as_exponent, (Bundle<C> a), low_bits_as_exponent(a.parts[k]))
FUSEZOO_BUNDLED(if_less, (Bundle<C> a, B b, B yes, B no),
                if_less(a.parts[k], b.parts[k], yes.parts[k], no.parts[k]))
#undef FUSEZOO_BUNDLED

// Calls finish(index, lanes, compute(gather(index, lanes))) for each Vec<C> of `count` elements,
// with `compute` on whole bundles as far as they go.
template <class C, class Gather, class Compute, class Finish>
FUSEZOO_INLINE void map_bundles(int64_t count, const Gather& gather, const Compute& compute,
                                const Finish& finish) {
  int64_t start = 0;
  for (; start + kBundleSize * kLanes<C> <= count; start += kBundleSize * kLanes<C>) {
    const Bundle<C> results = compute(bundle_of<C>(
        [&](int k) FUSEZOO_LAMBDA { return gather(start + k * kLanes<C>, AllLanes{}); }));
#pragma GCC unroll 4
    for (int k = 0; k < kBundleSize; ++k)
      finish(start + k * kLanes<C>, AllLanes{}, results.parts[k]);
  }
  for_each_vector<C>(count - start, [&](int64_t i, auto lanes) FUSEZOO_LAMBDA {
    finish(start + i, lanes, compute(gather(start + i, lanes)));
  });
}

}  // namespace fusezoo::FUSEZOO_TARGET
