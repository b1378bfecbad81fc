#pragma once

// gfx950 in the simulator.

#include "abi.cuh"

namespace jitccl {

inline constexpr u32 kWaveSize = 64;
inline constexpr bool kFp8IsFnuz = false;

}  // namespace jitccl

#include "arch/sim.cuh"
