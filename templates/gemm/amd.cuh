#pragma once

#include "gemm/pipeline.cuh"

namespace jitccl::gemm {

/// A wave's part of a tile on the AMD families, in pieces of 16 x 16. `Matrix` reads one step of a
/// piece's depth, and multiplies two of them.
///
/// A lane's sums lie down a column of the instruction's result. So the weights are its first
/// operand and the inputs its second, which gives a lane neighbouring columns of the product.
template <class In, Layout Weights, class Shape, class Matrix>
class AmdMath : public Quarters<Shape> {
  using Part = Quarters<Shape>;
  static constexpr u32 kDown = 4;
  static constexpr u32 kAcross = Shape::kN / 4 / 16;
  static constexpr u32 kRowBytes = Shape::kK * sizeof(In);
  static constexpr u32 kSums = 16 * 16 / kWaveSize;

 public:
  static constexpr u32 kSteps = kRowBytes / Matrix::kStepBytes;
  static constexpr bool kAddsFp8Coarsely = false;
  static constexpr bool kReadsAhead = true;
  template <u32 Count>
  using Copies = Matrix::template Copies<Count>;

  struct Operands {
    Matrix::Operand inputs[kDown];
    Matrix::Operand weights[kAcross];
  };

  [[nodiscard]] JITCCL_DEVICE Operands read(SharedAddress inputs, SharedAddress weights,
                                            u32 step) const {
    Operands operands;
#pragma unroll
    for (u32 i = 0; i < kDown; ++i) {
      operands.inputs[i] =
          Matrix::template read_rows<kRowBytes>(inputs + (Part::top() + 16 * i) * kRowBytes, step);
    }
#pragma unroll
    for (u32 j = 0; j < kAcross; ++j) {
      const u32 column = Part::left() + 16 * j;
      if constexpr (Weights == Layout::nk) {
        operands.weights[j] =
            Matrix::template read_rows<kRowBytes>(weights + column * kRowBytes, step);
      } else {
        constexpr u32 kPitch = Shape::kN * sizeof(In);
        operands.weights[j] =
            Matrix::template read_columns<kPitch>(weights + 32 * step * kPitch, column);
      }
    }
    return operands;
  }

  JITCCL_DEVICE void add_product(const Operands& operands) {
#pragma unroll
    for (u32 i = 0; i < kDown; ++i) {
#pragma unroll
      for (u32 j = 0; j < kAcross; ++j) {
        Matrix::multiply(In{}, sums_[i][j], operands.weights[j], operands.inputs[i]);
      }
    }
  }

  /// Calls `put(row, column, sums)` for this thread's pairs of columns.
  template <class Put>
  JITCCL_DEVICE void each_pair(Put put) const {
#pragma unroll
    for (u32 piece = 0; piece < kDown * kAcross; ++piece) {
      const Sums& sums = sums_[piece / kAcross][piece % kAcross];
      const u32 row = Part::top() + piece / kAcross * 16 + lane() % 16;
      const u32 column = Part::left() + piece % kAcross * 16 + lane() / 16 * kSums;
#pragma unroll
      for (u32 k = 0; k < kSums; k += 2) put(row, column + k, {sums[k], sums[k + 1]});
    }
  }

 private:
  Sums sums_[kDown][kAcross] = {};
};

}  // namespace jitccl::gemm
