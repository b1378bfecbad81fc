#pragma once

#include <array>
#include <jitccl/gemm.hpp>

#include "runtime/device/device.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/plan.hpp"
#include "templates/abi.cuh"

namespace jitccl::gemm {

/// One call of a GEMM operation, apart from its buffers. Making it checks its values, and throws
/// Error{invalid_argument}.
struct Problem {
  Problem(const Operation& operation, GemmShape product, DType input_dtype,
          const GemmOptions& chosen, int ranks);

  [[nodiscard]] Request request() const;
  [[nodiscard]] Specialization specialization(const Choice& choice,
                                              custom::CodeRef code = {}) const;
  /// The epilogue or the activation, as the GEMM kernel would apply it.
  [[nodiscard]] const Epilogue& epilogue() const;
  /// The epilogue or the activation together with the bias, for the collective of an unfused pair
  /// that reduces.
  [[nodiscard]] Epilogue epilogue_of_sum() const;
  /// Every kernel that such a call can need at any shape. Throws if there is none.
  [[nodiscard]] std::vector<Specialization> kernels(const Topology& topology) const;

  [[nodiscard]] std::size_t shard_rows() const { return (shape.m + world - 1) / world; }
  [[nodiscard]] std::size_t gathered_bytes() const { return shape.m * shape.k * size_of(dtype); }
  [[nodiscard]] std::size_t product_bytes() const {
    return shape.m * shape.n * size_of(output_dtype);
  }

  const GemmOperation& op;
  GemmShape shape;
  DType dtype;
  DType output_dtype;
  const GemmOptions& options;
  int world;
};

/// The caller's buffers of a call.
struct Tensors {
  enum Role { output, gathered, input, weight, bias, input_scale, weight_scale, roles };

  /// Throws Error{invalid_argument} if one is missing, misaligned or would be overwritten.
  Tensors(const Problem& call, int rank, const void* input_data, const void* weight_data,
          void* output_data);

  /// The output and the gathered input.
  [[nodiscard]] std::array<Poison, 2> outputs(jit::Family family, const Problem& call) const;

  std::array<Extent, roles> of;
};

}  // namespace jitccl::gemm
