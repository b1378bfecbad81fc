#pragma once

// Shared memory as the GEMMs of all AMD families address it.

#include "arch/amd.cuh"

namespace jitccl {

template <class T>
using InShared = T __attribute__((address_space(3)));
using SharedAddress = InShared<u8>*;

template <u32 Bytes>
JITCCL_DEVICE SharedAddress shared_memory() {
  JITCCL_SHARED __attribute__((aligned(128))) u8 memory[Bytes];
  return (SharedAddress)memory;
}

JITCCL_DEVICE Pack load_shared(SharedAddress from) {
  return bit_cast<Pack, PackVector>(*(InShared<PackVector>*)from);
}
JITCCL_DEVICE void store_shared(SharedAddress to, u32 word) { *(InShared<u32>*)to = word; }

template <class T, int Count>
using Vector = T __attribute__((ext_vector_type(Count)));

}  // namespace jitccl
