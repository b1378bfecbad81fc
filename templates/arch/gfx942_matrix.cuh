#pragma once

// The primitives of gfx942's main loop.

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

// MFMA: sums += A x B, for 16 rows, 16 columns and 32 bytes of depth.
JITCCL_DEVICE void wave_product(f16 /*type*/, Sums& sums, u64 a, u64 b) {
  using Operand = Vector<_Float16, 4>;
  sums = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Operand>(a), bit_cast<Operand>(b), sums, 0,
                                               0, 0);
}
JITCCL_DEVICE void wave_product(bf16 /*type*/, Sums& sums, u64 a, u64 b) {
  using Operand = Vector<short, 4>;
  sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Operand>(a), bit_cast<Operand>(b), sums,
                                                   0, 0, 0);
}
JITCCL_DEVICE void wave_product(f8 /*type*/, Sums& sums, u64 a, u64 b) {
  sums = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bit_cast<long>(a), bit_cast<long>(b), sums, 0,
                                                    0, 0);
}

}  // namespace jitccl
