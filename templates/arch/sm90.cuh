#pragma once

#include "arch/nvidia.cuh"

namespace jitccl {

// Programmatic dependent launch: a kernel is set up while the one before it still runs.
JITCCL_DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
JITCCL_DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

JITCCL_DEVICE u32 narrow(f8 /*type*/, FloatPair pair) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(pair.high), "f"(pair.low));
  return bytes;
}

}  // namespace jitccl
