#pragma once

// The primitives of gfx1250's main loop.

#include "arch/amd_shared.cuh"

namespace jitccl {

/// Unlike block_sync, it waits for no access to global memory.
JITCCL_DEVICE void shared_sync() {
  asm volatile("s_wait_dscnt 0" ::: "memory");
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
}

/// Waits count a wave's instructions, so one must be issued even if no lane has anything to copy.
JITCCL_DEVICE void start_copy(SharedAddress to, const u8* from, bool exists) {
  static const Pack kZeros = {};
  using Words = Vector<int, 4>;
  __builtin_amdgcn_global_load_async_to_lds_b128(
      exists ? global<Words>(from) : global<Words>(&kZeros), (InShared<Words>*)to, 0, 0);
}
/// Waits until at most `Copies` are under way. They land in the order in which they were started.
template <u32 Copies>
JITCCL_DEVICE void wait_for_all_but() {
  asm volatile("s_wait_asynccnt %0" ::"n"(Copies) : "memory");
}

// The whole wave calls these two.
JITCCL_DEVICE Pack read_pack(SharedAddress from) { return load_shared(from); }
/// Each eight lanes name the rows of a matrix of 16-bit elements, and get its columns.
JITCCL_DEVICE Pack read_transposed(SharedAddress row) {
  return bit_cast<Pack>(__builtin_amdgcn_ds_load_tr16_b128_v8i16((InShared<Vector<short, 8>>*)row));
}

using Sums = Vector<float, 8>;

// WMMA: sums += A x B, for 16 rows, 16 columns and 64 bytes of depth.
JITCCL_DEVICE void wave_product(f16 /*type*/, Sums& sums, PackPair a, PackPair b) {
  using Operand = Vector<_Float16, 16>;
  sums = __builtin_amdgcn_wmma_f32_16x16x32_f16(false, bit_cast<Operand>(a), false,
                                                bit_cast<Operand>(b), 0, sums, false, false);
}
JITCCL_DEVICE void wave_product(bf16 /*type*/, Sums& sums, PackPair a, PackPair b) {
  using Operand = Vector<__bf16, 16>;
  sums = __builtin_amdgcn_wmma_f32_16x16x32_bf16(false, bit_cast<Operand>(a), false,
                                                 bit_cast<Operand>(b), 0, sums, false, false);
}
JITCCL_DEVICE void wave_product(f8 /*type*/, Sums& sums, PackPair a, PackPair b) {
  using Operand = Vector<int, 8>;
  sums = __builtin_amdgcn_wmma_f32_16x16x64_fp8_fp8(bit_cast<Operand>(a), bit_cast<Operand>(b), 0,
                                                    sums, false, false);
}

}  // namespace jitccl
