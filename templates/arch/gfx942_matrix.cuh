#pragma once

// The primitives of gfx942's main loop.

#include "arch/cdna_shared.cuh"

namespace jitccl {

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
