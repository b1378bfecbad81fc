#pragma once

// What the operations for mixtures of experts share on the host.

#include "runtime/dispatch/arguments.hpp"
#include "runtime/ops/call.hpp"
#include "templates/moe_abi.cuh"

namespace jitccl::moe {

/// Kernels index entries of the routing, and their bytes, in 32 bits.
inline constexpr std::size_t kMaxEntries = std::size_t{1} << 28;

void check_top_k(OpName op, int top_k);
/// Checks a shape, and returns the bytes of a token.
std::size_t check_shape(OpName op, const MoeShape& shape, int world, DType dtype);
/// Checks the number of rows that are grouped by expert.
void check_row_count(OpName op, std::size_t rows);

/// The tiles of a row.
std::size_t tiles_of(std::size_t row_bytes);
/// The arguments for tokens of so many tiles, before they are cut into pieces.
TileArgs tile_args(OpName op, const Channel& channel, const MoeShape& shape,
                   std::size_t token_tiles);
/// Cuts the tiles into pieces that fit staging memory, where each takes room for `copies`. Returns
/// the grid.
Plan cut_into_pieces(TileArgs& args, Plan grid, std::size_t copies);
/// Gives each block a single piece, for a launch that stages only flags.
Plan cut_into_shares(TileArgs& args, Plan grid);

[[noreturn]] void refuse_across_nodes(OpName op);
/// For `Implementation::prepare`.
void prepare(Engine& engine, Op op, DType dtype, const ReduceOptions& options);

template <std::size_t Count>
std::array<Extent, Count> extents_of(const std::array<NamedBuffer, Count>& all) {
  std::array<Extent, Count> extents;
  std::ranges::transform(all, extents.begin(),
                         [](const NamedBuffer& one) { return Extent{one.data, one.bytes}; });
  return extents;
}

}  // namespace jitccl::moe
