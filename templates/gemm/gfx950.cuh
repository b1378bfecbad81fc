#pragma once

#include "gemm/cdna.cuh"

namespace jitccl::gemm {

template <class In>
struct Gfx950Matrix : CdnaMatrix {
  static JITCCL_DEVICE void multiply(In type, Sums& sums, Operand a, Operand b) {
    wave_product(type, sums, a, b);
  }
};

/// The instruction for fp8 is twice as deep, so a lane has two packs of its row.
template <>
struct Gfx950Matrix<f8> : CdnaMatrix {
  static constexpr u32 kStepBytes = 128;
  using Operand = PackPair;

  template <u32 RowBytes>
  static JITCCL_DEVICE Operand read_rows(SharedAddress rows, u32 step) {
    return {CdnaMatrix::read_rows<RowBytes>(rows, 2 * step),
            CdnaMatrix::read_rows<RowBytes>(rows, 2 * step + 1)};
  }

  static JITCCL_DEVICE void multiply(f8 type, Sums& sums, Operand a, Operand b) {
    wave_product(type, sums, a, b);
  }
};

template <class In, class Out, Layout Weights, class Shape>
using Gfx950 = Pipeline<In, Out, Weights, Shape, AmdMath<In, Weights, Shape, Gfx950Matrix<In>>>;

}  // namespace jitccl::gemm
