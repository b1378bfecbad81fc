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

std::size_t packs_of(std::size_t row_bytes);
std::size_t tiles_of(std::size_t row_bytes);
/// The arguments for tokens of so many tiles, before they are cut into pieces.
TileArgs tile_args(OpName op, const Channel& channel, const MoeShape& shape,
                   std::size_t token_tiles);
/// Leaves out the blocks that would have no tile.
Plan within_tiles(const TileArgs& args, Plan grid);
/// Cuts the tiles into pieces that fit staging memory, where each takes room for `copies`. Returns
/// the grid.
Plan cut_into_pieces(TileArgs& args, Plan grid, std::size_t copies);
/// For a kernel that takes no tiles: gives each block a stretch of the packs. Returns whether the
/// mailbox has room for their flags, and with `mails_packs` for the packs too.
bool cut_into_shares(TileArgs& args, const Channel& channel, const Plan& grid,
                     std::size_t token_packs, bool mails_packs);
/// The plan for a call that does not fit the memory of the planned algorithm.
Plan stand_in_for(const Plan& unfit, const Engine& engine, const Operation& op, Request request);

[[noreturn]] void refuse_across_nodes(OpName op);
/// For `Implementation::prepare`.
void prepare(Engine& engine, Op op, DType dtype, const ReduceOptions& options);

}  // namespace jitccl::moe
