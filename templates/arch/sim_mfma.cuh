#pragma once

// MFMA lane by lane.

#include "arch/sim_shared.cuh"

namespace jitccl {

using Sums = float[4];

/// The instructions for 16 x 16 sums, by the formulas of AMD's matrix instruction calculator for
/// CDNA3. FlyDSL's lib/Dialect/FlyROCDL/CDNA3/MmaAtom.cpp agrees, and for the deeper ones of gfx950
/// so does the table of instructions in Composable Kernel's xdlops_gemm.hpp.
///
/// With q elements in a lane's operand, A[i][k] is element k % q of lane 16 * (k / q) + i, and
/// B[k][j] of lane 16 * (k / q) + j. D[i][j] is register i % 4 of lane 16 * (i / 4) + j.
template <class T, class Operand>
void wave_product(T type, Sums& sums, Operand a, Operand b, sim::Site site = sim::here()) {
  constexpr u32 kQ = sizeof(Operand) / sizeof(T);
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
