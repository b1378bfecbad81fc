#pragma once

// The primitives of sm80's main loop. docs/architecture.md states what each must do.

#include "arch/nvidia_shared.cuh"

namespace jitccl {

JITCCL_DEVICE void start_copy(SharedAddress to, const u8* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}
JITCCL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <u32 Groups>
JITCCL_DEVICE void wait_for_all_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
}

template <bool Transposed>
JITCCL_DEVICE Pack load_matrices(SharedAddress row) {
  Pack p;
#define JITCCL_LOAD_MATRICES(form)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])       \
               : "r"(row)                                                                 \
               : "memory")
  if constexpr (Transposed) {
    JITCCL_LOAD_MATRICES(".trans");
  } else {
    JITCCL_LOAD_MATRICES("");
  }
#undef JITCCL_LOAD_MATRICES
  return p;
}

#define JITCCL_WAVE_PRODUCT(type, depth, name)                                              \
  JITCCL_DEVICE void wave_product(type, float (&sums)[4], Pack a, u32 b0, u32 b1) {         \
    asm volatile("mma.sync.aligned.m16n8k" #depth ".row.col.f32." #name "." #name           \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])               \
                 : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), \
                   "r"(b1));                                                                \
  }
JITCCL_WAVE_PRODUCT(f16, 16, f16)
JITCCL_WAVE_PRODUCT(bf16, 16, bf16)
// For these GPUs the assembler makes the fp8 instruction out of 16-bit ones, with sums of its own
// that spill. Widening here adds straight to the caller's.
#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
inline constexpr bool kWidensFp8 = true;

JITCCL_DEVICE u32 as_f16_pair(u32 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(bytes)));
  return pair;
}
/// It takes the depth in another order than the instruction does, but alike for both operands.
JITCCL_DEVICE void wave_product(f8 /*type*/, float (&sums)[4], Pack a, u32 b0, u32 b1) {
  const auto add_half = [&](u32 top, u32 bottom, u32 b) {
    const Pack rows{
        {as_f16_pair(top), as_f16_pair(bottom), as_f16_pair(top >> 16), as_f16_pair(bottom >> 16)}};
    wave_product(f16{}, sums, rows, as_f16_pair(b), as_f16_pair(b >> 16));
  };
  add_half(a.word[0], a.word[1], b0);
  add_half(a.word[2], a.word[3], b1);
}
#else
inline constexpr bool kWidensFp8 = false;
#if __CUDA_ARCH__ >= 890
JITCCL_WAVE_PRODUCT(f8, 32, e4m3)
#endif
#endif
#undef JITCCL_WAVE_PRODUCT

}  // namespace jitccl
