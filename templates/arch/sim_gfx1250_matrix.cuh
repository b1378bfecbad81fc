#pragma once

// WMMA, transposing loads and asynchronous copies, lane by lane.

#include "arch/sim_shared.cuh"

namespace jitccl {

/// The hardware counts single copies.
inline void start_copy(SharedAddress to, const u8* from, bool exists,
                       sim::Site site = sim::here()) {
  sim::start_copy(to, from, exists, site);
  sim::hooks().commit_copies();
}
template <u32 Copies>
void wait_for_all_but() {
  sim::hooks().await_copies(Copies);
}

inline Pack read_pack(SharedAddress from) { return load_shared(from); }

/// ds_load_tr16_b128: element j of lane 8 g + c is element c of what lane 8 g + j names. So says
/// AMD's rocKE, at rocke_conv_tr_frag, and HipKittens' kernels for gfx1250 rely on the same.
inline Pack read_transposed(SharedAddress row, sim::Site site = sim::here()) {
  const sim::Halves* const named = sim::exchange(*reinterpret_cast<const sim::Halves*>(row), site);
  const u32 g = thread_index() % kWaveSize / 8;
  const u32 c = thread_index() % 8;
  sim::Halves result;
  for (u32 j = 0; j < 8; ++j) result.at[j] = named[8 * g + j].at[c];
  return bit_cast<Pack>(result);
}

using Sums = float[8];

/// v_wmma_f32_16x16x32_{f16,bf16} and v_wmma_f32_16x16x64_fp8_fp8, as AMD's FlyDSL has them in
/// lib/Dialect/FlyROCDL/GFX1250/MmaAtom.cpp. wmma_adaptor in AITER's csrc/include/opus/opus.hpp
/// agrees, except that it numbers fp8's k otherwise; both number it alike in A and B, which is all
/// that a product depends on.
///
/// A[i][k] is element 8 * (k / 16) + k % 8 of lane 16 * (k / 8 % 2) + i, and B[k][j] the same with
/// j. D[i][j] is register i % 8 of lane 16 * (i / 8) + j.
template <class T>
void wave_product(T type, Sums& sums, PackPair a, PackPair b, sim::Site site = sim::here()) {
  constexpr u32 kDepth = 64 / sizeof(T);
  const auto* const lanes = sim::exchange(sim::operands_of<kDepth / 2>(type, &a, &b), site);
  const u32 j = thread_index() % 16;
  for (u32 i = 0; i < 16; ++i) {
    if (16 * (i / 8) + j != thread_index() % kWaveSize) continue;
    for (u32 k = 0; k < kDepth; ++k) {
      const u32 element = 8 * (k / 16) + k % 8;
      sums[i % 8] +=
          lanes[16 * (k / 8 % 2) + i].a[element] * lanes[16 * (k / 8 % 2) + j].b[element];
    }
  }
}

}  // namespace jitccl
