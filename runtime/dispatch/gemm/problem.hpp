#pragma once

#include <algorithm>
#include <array>
#include <jitccl/gemm.hpp>

#include "runtime/device/device.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/plan.hpp"
#include "templates/abi.cuh"

namespace jitccl::gemm {

/// How the ranks share the rows of a product. Each has `rows` of them, until they run out.
struct Shards {
  /// Unless they are `chosen`, the shards are as small as they can be.
  Shards(std::size_t all_rows, std::size_t chosen, int ranks)
      : m(all_rows), rows(chosen != 0 ? chosen : (m + ranks - 1) / ranks), world(ranks) {}

  [[nodiscard]] std::size_t rows_of(int rank) const {
    return std::min(rows, m - std::min(m, rank * rows));
  }
  [[nodiscard]] std::size_t output_rows(const GemmOperation& op, int rank) const {
    if (op.scatters_output) return rows_of(rank);
    return op.peers_write_output ? world * rows_of(rank) : m;
  }

  std::size_t m;
  std::size_t rows;
  int world;
};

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

  [[nodiscard]] Shards shards() const { return {shape.m, options.shard_rows, world}; }
  [[nodiscard]] std::size_t shard_rows() const { return shards().rows; }
  [[nodiscard]] std::size_t rows_of(int rank) const { return shards().rows_of(rank); }
  /// Whether the operation needs shards, and the last are shorter than the first.
  [[nodiscard]] bool is_uneven() const {
    return shard_rows() * world != shape.m && op.id != Op::gemm_all_reduce;
  }
  [[nodiscard]] std::size_t output_columns() const { return shape.n / (options.gated ? 2 : 1); }
  [[nodiscard]] bool gathers_scales() const {
    return op.gathers_input && options.input_scale.data != nullptr &&
           options.input_scale.is_blockwise;
  }
  // These are the bytes of one row.
  [[nodiscard]] std::size_t input_pitch() const { return shape.k * size_of(dtype); }
  [[nodiscard]] std::size_t output_pitch() const {
    return output_columns() * size_of(output_dtype);
  }
  [[nodiscard]] std::size_t scale_pitch() const {
    return (shape.k + kScaleBlock - 1) / kScaleBlock * sizeof(float);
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
  enum Role {
    output,
    gathered,
    gathered_scale,
    input,
    weight,
    bias,
    input_scale,
    weight_scale,
    roles
  };

  /// Throws Error{invalid_argument} if one is missing, misaligned or would be overwritten.
  Tensors(const Problem& call, int rank, const void* input_data, const void* weight_data,
          void* output_data);

  /// The output, the gathered input and its scales.
  [[nodiscard]] std::array<Poison, 3> outputs(jit::Family family, const Problem& call) const;

  std::array<Extent, roles> of;
};

}  // namespace jitccl::gemm
