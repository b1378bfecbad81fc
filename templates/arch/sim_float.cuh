#pragma once

// The simulator's conversions. Not every host compiler has the narrow types.

#include "arch/soft_float.cuh"

namespace jitccl {
namespace sim {

/// The magnitude of `value` in a narrower format that has no largest exponent, rounded to nearest
/// even. Infinities and NaNs come out beyond any real format's range.
template <int FractionBits, int Bias>
u32 round_magnitude(float value) {
  constexpr int kDropped = 23 - FractionBits;
  constexpr u32 kRebias = (127 - Bias) << 23;
  const u32 bits = bit_cast<u32>(value) & 0x7FFFFFFF;
  if (bits >= kRebias + (1 << 23)) {
    return (bits - kRebias + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  }
  // This number's last place is the smallest subnormal, so adding it does the rounding.
  constexpr u32 kRounder = kRebias + ((kDropped + 1) << 23);
  return bit_cast<u32>(bit_cast<float>(bits) + bit_cast<float>(kRounder)) - kRounder;
}

inline u32 to_f16(float value) {
  if (value != value) return 0x7FFF;
  const u32 magnitude = round_magnitude<10, 15>(value);
  return (bit_cast<u32>(value) >> 31 << 15) | (magnitude < 0x7C00 ? magnitude : 0x7C00);
}

inline float from_f16(u32 bits) {
  const u32 sign = bits >> 15 << 31;
  const u32 rest = (bits & 0x7FFF) << 13;
  if ((bits & 0x7C00) == 0x7C00) return bit_cast<float>(sign | rest | 0x7F800000);
  return bit_cast<float>(sign | rest) * 0x1p112F;
}

inline u32 to_f8(float value) {
  const u32 sign = bit_cast<u32>(value) >> 31 << 7;
  const u32 magnitude = round_magnitude<3, kFp8IsFnuz ? 8 : 7>(value);
  if (magnitude > 0x7F) return kFp8IsFnuz ? 0x80 : sign | 0x7F;
  return kFp8IsFnuz && magnitude == 0 ? 0 : sign | magnitude;
}

}  // namespace sim

inline FloatPair widen(f16 /*type*/, u32 word) {
  return {sim::from_f16(word & 0xFFFF), sim::from_f16(word >> 16)};
}
inline u32 narrow(f16 /*type*/, FloatPair pair) {
  return sim::to_f16(pair.low) | sim::to_f16(pair.high) << 16;
}
inline u32 narrow(bf16 /*type*/, FloatPair pair) {
  return round_to_bf16(pair.low) | round_to_bf16(pair.high) << 16;
}
/// As on AMD, a value beyond the format's range becomes NaN.
inline u32 narrow(f8 /*type*/, FloatPair pair) {
  return sim::to_f8(pair.low) | sim::to_f8(pair.high) << 8;
}

}  // namespace jitccl
