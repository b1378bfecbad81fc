#pragma once

#include "arch/pdl.cuh"

namespace jitccl {

JITCCL_DEVICE u32 narrow(f8 /*type*/, FloatPair pair) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(pair.high), "f"(pair.low));
  return bytes;
}

}  // namespace jitccl
