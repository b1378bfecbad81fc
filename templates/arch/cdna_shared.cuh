#pragma once

// What the main loops of gfx942 and gfx950 do alike.

#include "arch/amd_shared.cuh"

namespace jitccl {

/// Unlike block_sync, it leaves loads from global memory in flight.
JITCCL_DEVICE void shared_sync() {
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
}

// The whole wave calls these three.
JITCCL_DEVICE Pack read_pack(SharedAddress from) { return load_shared(from); }
JITCCL_DEVICE u32 read_half(SharedAddress from) { return *(InShared<u16>*)from; }
JITCCL_DEVICE void write_pack(SharedAddress to, Pack pack) {
  *(InShared<PackVector>*)to = bit_cast<PackVector>(pack);
}

using Sums = Vector<float, 4>;

}  // namespace jitccl
