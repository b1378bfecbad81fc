#pragma once

// The primitives that gfx942 and gfx950 share. They have one memory model.

#include "arch/amd.cuh"

namespace jitccl {

inline constexpr u32 kWaveSize = 64;

JITCCL_DEVICE void drain() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }

// The scope is sc0 and sc1. The flags say DATA_FORMAT 32, since zero marks an unbound buffer.
using RelaxedPack = SystemPack<1 | 16, 4 << 15>;
JITCCL_DEVICE Pack load_relaxed(const Pack* from) { return RelaxedPack(from).load(); }
JITCCL_DEVICE void store_relaxed(Pack* to, Pack pack) { RelaxedPack(to).store(pack); }

// hipRTC 6.3 and clang 22 drop the wait between a fence's L2 write-back and the store after it
// when they see nothing pending (llvm-project pull request 178316), so it is written out.
JITCCL_DEVICE void fence_release() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  drain();
}
JITCCL_DEVICE void local_fence() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  drain();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

}  // namespace jitccl
