#pragma once

#include "arch/amd_bf16.cuh"

namespace jitccl {

inline constexpr u32 kWaveSize = 32;
inline constexpr bool kFp8IsFnuz = false;  ///< OCP: at most 448; 0x7F and 0xFF are NaN.

JITCCL_DEVICE void drain() { asm volatile("s_wait_loadcnt 0\ns_wait_storecnt 0" ::: "memory"); }

// The scope is SCOPE_SYS. A buffer without swizzling needs no flags.
using RelaxedPack = SystemPack<3 << 3, 0>;
JITCCL_DEVICE Pack load_relaxed(const Pack* from) { return RelaxedPack(from).load(); }
JITCCL_DEVICE void store_relaxed(Pack* to, Pack pack) {
  // An earlier access whose address translation fails is replayed with those behind it, and a
  // store that landed twice would refill a slot. The compiler does the same before atomic stores.
  asm volatile("s_wait_xcnt 0" ::: "memory");
  RelaxedPack(to).store(pack);
}

JITCCL_DEVICE void fence_release() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }
JITCCL_DEVICE void local_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

}  // namespace jitccl
