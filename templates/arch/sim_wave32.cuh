#pragma once

// sm80, sm90 and gfx1250 in the simulator.

#include "abi.cuh"

namespace jitccl {

inline constexpr u32 kWaveSize = 32;
inline constexpr bool kFp8IsFnuz = false;

}  // namespace jitccl

#include "arch/sim.cuh"
