#pragma once

// What the GEMM operations take. docs/gemm.md describes them.

#include <cstddef>
#include <jitccl/custom.hpp>
#include <jitccl/types.hpp>
#include <optional>

namespace jitccl {

/// One rank's product: m x k times k x n. `k` is a multiple of 8, or of 16 for fp8.
struct GemmShape {
  std::size_t m = 0;
  std::size_t n = 0;
  std::size_t k = 0;
};

enum class Activation { none, gelu, gelu_tanh, silu };

/// Factors of an fp8 product, in device memory. Without data it is 1.
struct Scale {
  const float* data = nullptr;
  /// A factor for each of the product's m rows, or for the weight each of its n columns.
  bool is_vector = false;
  /// A row-major matrix with a factor for each 1 x 128 block of the input, or for each 128 x 128
  /// block of the weight.
  bool is_blockwise = false;
};

/// The product is rounded to the output's dtype, and summed over the ranks if the operation does
/// so. Then come, in fp32, the bias and the activation or epilogue.
struct GemmOptions {
  WeightLayout layout = WeightLayout::nk;
  const void* bias = nullptr;  ///< n elements of the output's dtype.
  Activation activation = Activation::none;
  Epilogue epilogue{};  ///< With its arguments. It takes the place of an activation.
  /// For fp8: f16 or bf16, by default bf16. Otherwise the output has the inputs' dtype.
  std::optional<DType> output_dtype{};
  Scale input_scale{};
  Scale weight_scale{};
  void* gathered = nullptr;  ///< For all_gather_gemm: takes the gathered input, if given.
  Algorithm algorithm = Algorithm::automatic;
  Tiling tiling{};
  /// The output has n / 2 columns: the activation of the first half, times the second half.
  bool gated = false;
  float* gathered_scale = nullptr;  ///< Takes the gathered input's block scales, if given.
  /// Each rank has this many rows, until they run out. By default it is m / world, rounded up.
  std::size_t shard_rows = 0;
};

}  // namespace jitccl
