#pragma once

#include <initializer_list>

#include "templates/abi.cuh"

namespace jitccl {

/// Stands for a call in the flags that ranks trade, so that they notice if their calls differ.
inline u64 fingerprint(std::initializer_list<u64> facts) {
  u64 mixed = 0;
  for (const u64 fact : facts) mixed = (mixed ^ mixed >> 32 ^ fact) * 0x9E37'79B9'7F4A'7C15;
  return mixed != 0 ? mixed : 1;
}

}  // namespace jitccl
