// Small kernels that put the emulator itself to the test.
#pragma once

#include "common/kernel.h"

namespace fusezoo {

struct PlantedArgs {
  const char* name;
  const float* input;
  float* output;
  int64_t count;
  // Chooses between a kernel's sound form and its planted fault, or gives the size to try.
  int64_t knob;
};

FUSEZOO_DECLARE_KERNEL(planted_fault, PlantedArgs)
FUSEZOO_DECLARE_KERNEL(primitive, PlantedArgs)

}  // namespace fusezoo
