#pragma once

#include "arch/amd.cuh"

namespace jitccl {

inline constexpr u32 kWaveSize = 32;

JITCCL_DEVICE void fence_release() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }
JITCCL_DEVICE void local_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

JITCCL_DEVICE u32 narrow(bf16 /*type*/, FloatPair pair) {
  using Wide = float __attribute__((ext_vector_type(2)));
  using Narrow = __bf16 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(__builtin_convertvector(Wide{pair.low, pair.high}, Narrow));
}

}  // namespace jitccl
