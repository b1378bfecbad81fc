#pragma once

// For the AMD families that have an instruction to round to bf16.

#include "arch/amd.cuh"

namespace jitccl {

JITCCL_DEVICE u32 narrow(bf16 /*type*/, FloatPair pair) {
  using Wide = float __attribute__((ext_vector_type(2)));
  using Narrow = __bf16 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(__builtin_convertvector(Wide{opaque(pair.low), opaque(pair.high)}, Narrow));
}

}  // namespace jitccl
