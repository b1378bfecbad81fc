#pragma once

// The primitives of gfx950's main loop.

#include "arch/cdna_shared.cuh"

namespace jitccl {

// MFMA: sums += A x B, for 16 rows, 16 columns and a depth of 64 bytes, or of 128 for fp8.
JITCCL_DEVICE void wave_product(f16 /*type*/, Sums& sums, Pack a, Pack b) {
  using Operand = Vector<_Float16, 8>;
  sums = __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Operand>(a), bit_cast<Operand>(b), sums, 0,
                                                0, 0);
}
JITCCL_DEVICE void wave_product(bf16 /*type*/, Sums& sums, Pack a, Pack b) {
  using Operand = Vector<__bf16, 8>;
  sums = __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Operand>(a), bit_cast<Operand>(b), sums,
                                                 0, 0, 0);
}
/// Format 0 is e4m3. Scales that are the constant 0 select the instruction that has none.
JITCCL_DEVICE void wave_product(f8 /*type*/, Sums& sums, PackPair a, PackPair b) {
  using Operand = Vector<int, 8>;
  sums = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      bit_cast<Operand>(a), bit_cast<Operand>(b), sums, 0, 0, 0, 0, 0, 0);
}

}  // namespace jitccl
