#pragma once

#include "gemm/pipeline.cuh"

namespace jitccl::gemm {

/// A wave's part of a tile, in pieces of 16 x 8.
template <class In, Layout Weights, class Shape>
class Sm80Math : public Quarters<Shape> {
  static constexpr u32 kDown = 4;
  static constexpr u32 kAcross = Shape::kN / 4 / 8;
  static constexpr u32 kRowBytes = Shape::kK * sizeof(In);

 public:
  using Quarters<Shape>::top;
  using Quarters<Shape>::left;
  static constexpr u32 kSteps = kRowBytes / 32;
  /// The tensor cores keep fewer bits than fp32 has when they add fp8 products.
  static constexpr bool kAddsFp8Coarsely = true;
  /// Widened operands of a wide tile leave no registers for those of the next step.
  static constexpr bool kReadsAhead = !(kSame<In, f8> && kWidensFp8 && Shape::kN > 64);

  template <u32 Count>
  struct Copies {
    JITCCL_DEVICE void start(u32 /*index*/, SharedAddress to, const u8* from, bool exists) const {
      start_copy(to, from, exists);
    }
    JITCCL_DEVICE void commit() const { commit_copies(); }
    template <u32 Groups>
    JITCCL_DEVICE void await_copies(Pending<Groups> /*allowed*/) const {
      wait_for_all_but<Groups>();
    }
  };

  struct Operands {
    Pack inputs[kDown];
    Pack weights[kAcross / 2];  ///< Each for two pieces.
  };

  [[nodiscard]] JITCCL_DEVICE Operands read(SharedAddress inputs, SharedAddress weights,
                                            u32 step) const {
    Operands operands;
#pragma unroll
    for (u32 i = 0; i < kDown; ++i) {
      operands.inputs[i] = load_matrices<false>(
          inputs + swizzled<kRowBytes>(top() + lane() % 16, 2 * step + lane() / 16) +
          16 * i * kRowBytes);
    }
#pragma unroll
    for (u32 j = 0; j < kAcross / 2; ++j) {
      if constexpr (Weights == Layout::nk) {
        const u32 row = left() + lane() / 16 * 8 + lane() % 8;
        operands.weights[j] = load_matrices<false>(
            weights + swizzled<kRowBytes>(row, 2 * step + lane() / 8 % 2) + 16 * j * kRowBytes);
      } else {
        constexpr u32 kPitch = Shape::kN * sizeof(In);
        operands.weights[j] = load_matrices<true>(
            weights + swizzled<kPitch>(lane() % 16, left() / 8 + 2 * j + lane() / 16) +
            16 * step * kPitch);
      }
    }
    return operands;
  }

  JITCCL_DEVICE void add_product(const Operands& operands) {
#pragma unroll
    for (u32 j = 0; j < kAcross; ++j) {
      const Pack& both = operands.weights[j / 2];
#pragma unroll
      for (u32 turn = 0; turn < kDown; ++turn) {
        const u32 i = j % 2 == 0 ? turn : kDown - 1 - turn;  // Neighbours share an operand.
        wave_product(In{}, sums_[i][j], operands.inputs[i], both.word[j % 2 * 2],
                     both.word[j % 2 * 2 + 1]);
      }
    }
  }

  /// Calls `put(row, column, sums)` for this thread's pairs of columns.
  template <class Put>
  JITCCL_DEVICE void each_pair(Put put) const {
#pragma unroll
    for (u32 i = 0; i < 2 * kDown; ++i) {
#pragma unroll
      for (u32 j = 0; j < kAcross; ++j) {
        const float* const sums = sums_[i / 2][j] + i % 2 * 2;
        put(top() + 8 * i + lane() / 4, left() + 8 * j + lane() % 4 * 2, {sums[0], sums[1]});
      }
    }
  }

 private:
  float sums_[kDown][kAcross][4] = {};
};

/// The main loop of sm80. In the simulator it also stands in for that of sm90.
template <class In, class Out, Layout Weights, class Shape>
using Sm80 = Pipeline<In, Out, Weights, Shape, Sm80Math<In, Weights, Shape>>;

}  // namespace jitccl::gemm
