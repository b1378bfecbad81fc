#pragma once

// The five GEMM operations' descriptions, and their kernels.

#include <jitccl/gemm.hpp>

#include "runtime/dispatch/operation.hpp"

namespace jitccl {

/// A GEMM operation: a main loop between a prologue and an epilogue.
struct GemmOperation : Operation {
  std::string_view prologue;
  std::string_view epilogue;
  const Operation* collective;  ///< The unfused pair ends or starts with it, if any.
  bool gathers_input;           ///< The collective comes before the product.
  bool scatters_output;         ///< A rank gets only its share of the rows.
  bool peers_write_output;      ///< They do so while the epilogue runs.

  [[nodiscard]] bool communicates() const { return collective != nullptr; }
  /// Whether the ranks' products are summed, so that the bias and the epilogue come after that.
  [[nodiscard]] bool reduces() const {
    return communicates() && collective->signature.has_reduction;
  }
};

extern const GemmOperation kGemm;
extern const GemmOperation kAllGatherGemm;
extern const GemmOperation kGemmReduceScatter;
extern const GemmOperation kGemmAllToAll;
extern const GemmOperation kGemmAllReduce;

namespace gemm {

/// Stands in where only the kernels matter. Every dtype and number of ranks takes it.
inline constexpr GemmShape kEmptyShape{0, 16, 16};

inline bool is_fp8(DType dtype) { return dtype == DType::f8_e4m3; }
/// Throws Error{invalid_argument} for an operation that is no GEMM.
const GemmOperation& of(const Operation& op);
inline const GemmOperation& of(Op id) { return of(operation(id)); }
inline DType result_dtype(const Specialization& kernel) {
  return is_fp8(kernel.dtype) ? kernel.gemm.output : kernel.dtype;
}

}  // namespace gemm
}  // namespace jitccl
