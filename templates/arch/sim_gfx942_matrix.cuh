#pragma once

// MFMA lane by lane, and the banks of LDS.

#include "arch/sim_shared.cuh"

namespace jitccl {
namespace sim {

/// LDS has 32 banks of 4 bytes. It serves a wave in phases, within which two words of one bank
/// would take turns. The main loop is laid out so that they never do, so here that is an error.
template <class PhaseOf>
void check_banks(SharedAddress address, u32 words, PhaseOf phase_of, Site site) {
  const u64* const lanes = exchange(reinterpret_cast<u64>(address) / 4, site);
  const u32 lane = thread_index() % kWaveSize;
  for (u32 other = 0; other < lane; ++other) {
    if (phase_of(other) == phase_of(lane) && lanes[other] != lanes[lane] &&
        lanes[other] % 32 / words == lanes[lane] % 32 / words) {
      hooks().fault("a bank conflict in LDS", site);
    }
  }
}

}  // namespace sim

/// Lanes 0-3 go with 20-23, 4-7 with 16-19, 8-11 with 28-31 and 12-15 with 24-27; likewise from 32.
inline Pack read_pack(SharedAddress from, sim::Site site = sim::here()) {
  sim::check_banks(from, 4, [](u32 lane) { return (lane % 32 < 16 ? lane : lane ^ 20) / 4; }, site);
  return load_shared(from);
}
inline u32 read_half(SharedAddress from, sim::Site site = sim::here()) {
  sim::check_banks(from, 1, [](u32 lane) { return lane / 32; }, site);
  return *reinterpret_cast<const u16*>(from);
}
inline void write_pack(SharedAddress to, Pack pack, sim::Site site = sim::here()) {
  sim::check_banks(to, 4, [](u32 lane) { return lane / 8; }, site);
  *reinterpret_cast<Pack*>(to) = pack;
}

using Sums = float[4];

/// v_mfma_f32_16x16x16_{f16,bf16} and v_mfma_f32_16x16x32_fp8_fp8, by the formulas of AMD's matrix
/// instruction calculator for CDNA3. FlyDSL's lib/Dialect/FlyROCDL/CDNA3/MmaAtom.cpp agrees.
///
/// With q of 4, or of 8 for fp8, A[i][k] is element k % q of lane 16 * (k / q) + i, and B[k][j] of
/// lane 16 * (k / q) + j. D[i][j] is register i % 4 of lane 16 * (i / 4) + j.
template <class T>
void wave_product(T type, Sums& sums, u64 a, u64 b, sim::Site site = sim::here()) {
  constexpr u32 kQ = 8 / sizeof(T);
  const auto* const lanes = sim::exchange(sim::operands_of<kQ>(type, &a, &b), site);
  const u32 j = thread_index() % 16;
  for (u32 i = 0; i < 16; ++i) {
    if (16 * (i / 4) + j != thread_index() % kWaveSize) continue;
    for (u32 k = 0; k < 4 * kQ; ++k) {
      sums[i % 4] += lanes[16 * (k / kQ) + i].a[k % kQ] * lanes[16 * (k / kQ) + j].b[k % kQ];
    }
  }
}

}  // namespace jitccl
