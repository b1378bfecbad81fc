#pragma once

// Shared memory as the GEMMs of all NVIDIA families address it.

#include "arch/nvidia.cuh"

namespace jitccl {

using SharedAddress = u32;

/// The launch sets its size.
template <u32 Bytes>
JITCCL_DEVICE SharedAddress shared_memory() {
  extern __shared__ __attribute__((aligned(1024))) u8 jitccl_shared[];
  return static_cast<u32>(__cvta_generic_to_shared(jitccl_shared));
}

JITCCL_DEVICE void shared_sync() { block_sync(); }

JITCCL_DEVICE Pack load_shared(SharedAddress from) {
  Pack p;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
               : "r"(from)
               : "memory");
  return p;
}
JITCCL_DEVICE void store_shared(SharedAddress to, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

}  // namespace jitccl
