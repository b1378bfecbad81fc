#pragma once

#include "arch/nvidia.cuh"

namespace jitccl {

// Kernels of a stream never overlap here.
JITCCL_DEVICE void await_previous_kernel() {}
JITCCL_DEVICE void admit_next_kernel() {}

}  // namespace jitccl
