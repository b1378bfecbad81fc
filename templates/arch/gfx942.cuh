#pragma once

#include "arch/amd.cuh"
#include "arch/soft_float.cuh"

namespace jitccl {

inline constexpr u32 kWaveSize = 64;

// hipRTC 6.3 and clang 22 drop the wait between a fence's L2 write-back and the store after it
// when they see nothing pending (llvm-project pull request 178316), so it is written out.
JITCCL_DEVICE void fence_release() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
}
JITCCL_DEVICE void local_fence() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

JITCCL_DEVICE u32 narrow(bf16 /*type*/, FloatPair pair) {
  return round_to_bf16(pair.low) | round_to_bf16(pair.high) << 16;
}

}  // namespace jitccl
