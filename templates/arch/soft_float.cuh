#pragma once

// Conversions for processors that have no instruction for them. Include after the primitives.

#include "arch/types.cuh"

namespace jitccl {

/// Rounds to nearest, ties to even.
JITCCL_DEVICE u32 round_to_bf16(float value) {
  const u32 bits = bit_cast<u32>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return is_nan ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace jitccl
