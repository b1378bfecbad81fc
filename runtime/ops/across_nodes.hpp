#pragma once

// The steps that several operations share across nodes. Each operation starts with a step within
// the node, so that a late rank is named by its own node. Lambdas go by reference, which spares
// their allocation.

#include "runtime/multinode/multinode.hpp"
#include "runtime/ops/call.hpp"

namespace jitccl::across_nodes {

using multinode::StagedPiece;

/// Where a piece starts in a buffer that is one part.
inline std::byte* piece_of(const void* buffer, Rows part, const Piece& piece) {
  return static_cast<std::byte*>(const_cast<void*>(buffer)) + piece.row * part.bytes + piece.column;
}

/// Checks the options, loads the kernels, and has the stream follow the earlier calls.
void begin(Engine& engine, const Operation& op, DType dtype, const ReduceOptions& options,
           Stream stream);

/// A step on the rail: a reduce-scatter of `count` elements a node, from the piece's stage 1 to
/// `output`. It may overwrite stage 0, and `output` may lie in either.
void reduce_scatter_on_rail(Engine& engine, const StagedPiece& piece, std::byte* output,
                            std::size_t count, DType dtype, ReduceOp reduce, Stream stream);
void sum_to_all(Engine& engine, const void* input, void* output, std::size_t bytes, DType dtype,
                const ReduceOptions& options, u64 mark, Stream stream);
/// Memory for a sum that a kernel of the local engine will read.
void* room_for_sum(Engine& engine, const Operation& op, std::size_t bytes, Stream stream);

/// Has `sum(output, mark)` make a reduction's result, and applies the call's epilogue to it.
void finish(Engine& engine, const Operation& op, const Call& call, Rows part,
            const std::function<void(void* output, u64 mark)>& sum);

}  // namespace jitccl::across_nodes
