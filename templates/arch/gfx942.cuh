#pragma once

#include "arch/cdna.cuh"
#include "arch/soft_float.cuh"

namespace jitccl {

inline constexpr bool kFp8IsFnuz = true;  ///< At most 240; 0x80 is NaN, and there is no -0.

JITCCL_DEVICE u32 narrow(bf16 /*type*/, FloatPair pair) {
  return round_to_bf16(pair.low) | round_to_bf16(pair.high) << 16;
}

}  // namespace jitccl
