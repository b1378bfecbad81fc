#pragma once

// For NVIDIA processors from compute capability 9.0 on.

#include "arch/nvidia.cuh"

namespace jitccl {

// Programmatic dependent launch: a kernel is set up while the one before it still runs.
JITCCL_DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
JITCCL_DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace jitccl
