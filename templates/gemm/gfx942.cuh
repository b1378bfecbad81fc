#pragma once

#include "gemm/cdna.cuh"

namespace jitccl::gemm {

struct Gfx942Matrix : CdnaMatrix {
  template <class T>
  static JITCCL_DEVICE void multiply(T type, Sums& sums, Operand a, Operand b) {
    // Each instruction takes half of every lane's depth, the same half of both operands.
#pragma unroll
    for (u32 k = 0; k < 4; k += 2) {
      wave_product(type, sums, u64{a.word[k + 1]} << 32 | a.word[k],
                   u64{b.word[k + 1]} << 32 | b.word[k]);
    }
  }
};

template <class In, class Out, Layout Weights, class Shape>
using Gfx942 = Pipeline<In, Out, Weights, Shape, AmdMath<In, Weights, Shape, Gfx942Matrix>>;

}  // namespace jitccl::gemm
