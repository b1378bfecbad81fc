#pragma once

#include "arch/nvidia.cuh"
#include "arch/soft_float.cuh"
#if __CUDA_ARCH__ >= 900
#include "arch/pdl.cuh"
#endif

namespace jitccl {

#if __CUDA_ARCH__ < 900
// Kernels of a stream never overlap here.
JITCCL_DEVICE void await_previous_kernel() {}
JITCCL_DEVICE void admit_next_kernel() {}
#endif

JITCCL_DEVICE u32 narrow(f8 /*type*/, FloatPair pair) {
  return round_to_e4m3(pair.low, kFp8IsFnuz) | round_to_e4m3(pair.high, kFp8IsFnuz) << 8;
}

}  // namespace jitccl
