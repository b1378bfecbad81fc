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

/// Rounds a NaN, or a value within the format's range, to nearest, ties to even. The FNUZ form has
/// a bias one higher, and its NaN where the other has negative zero.
JITCCL_DEVICE u32 round_to_e4m3(float value, bool fnuz) {
  const u32 sign = bit_cast<u32>(value) >> 31 << 7;
  const u32 magnitude = bit_cast<u32>(value) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return fnuz ? 0x80 : 0x7F;
  const u32 below_normal = fnuz ? 119 : 120;  // The f32 exponent field that maps to zero.
  u32 code = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - below_normal * 8;
  if (magnitude >> 23 <= below_normal) {
    // The last place of this number is the subnormals' step, so the addition does the rounding.
    const u32 large = (below_normal + 21) << 23;
    code = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(large)) - large;
  }
  return fnuz && code == 0 ? 0 : sign | code;
}

}  // namespace jitccl
