#pragma once

#include "gemm/amd.cuh"

namespace jitccl::gemm {

struct Gfx1250Matrix {
  static constexpr u32 kStepBytes = 64;
  /// Each half of the wave has every other pack of the 16 rows.
  using Operand = PackPair;

  template <u32 Count>
  struct Copies {
    JITCCL_DEVICE void start(u32 /*index*/, SharedAddress to, const u8* from, bool exists) const {
      start_copy(to, from, exists);
    }
    JITCCL_DEVICE void commit() const {}
    template <u32 Groups>
    JITCCL_DEVICE void await_copies(Pending<Groups> /*allowed*/) const {
      constexpr u32 kMost = 63;  // The counter has six bits.
      wait_for_all_but<(Groups * Count < kMost ? Groups * Count : kMost - 1)>();
    }
  };

  template <u32 RowBytes>
  static JITCCL_DEVICE Operand read_rows(SharedAddress rows, u32 step) {
    const u32 pack = 4 * step + lane() / 16;
    return {read_pack(rows + swizzled<RowBytes>(lane() % 16, pack)),
            read_pack(rows + swizzled<RowBytes>(lane() % 16, pack + 2))};
  }

  template <u32 RowBytes>
  static JITCCL_DEVICE Operand read_columns(SharedAddress rows, u32 first) {
    rows += swizzled<RowBytes>(lane() / 16 * 8 + lane() % 8, first / 8 + lane() / 8 % 2);
    return {read_transposed(rows), read_transposed(rows + 16 * RowBytes)};
  }

  template <class T>
  static JITCCL_DEVICE void multiply(T type, Sums& sums, Operand a, Operand b) {
    wave_product(type, sums, a, b);
  }
};

template <class In, class Out, Layout Weights, class Shape>
using Gfx1250 = Pipeline<In, Out, Weights, Shape, AmdMath<In, Weights, Shape, Gfx1250Matrix>>;

}  // namespace jitccl::gemm
