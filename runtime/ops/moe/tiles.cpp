#include "runtime/ops/moe/tiles.hpp"

#include <fmt/core.h>

#include <numeric>

#include "runtime/dispatch/pieces.hpp"

namespace jitccl::moe {

void check_top_k(OpName op, int top_k) {
  if (top_k >= 1 && std::cmp_less_equal(top_k, kMaxTopK)) return;
  refuse(op, fmt::format("top_k is {}. Valid values: 1 to {}", top_k, kMaxTopK));
}

std::size_t check_shape(OpName op, const MoeShape& shape, int world, DType dtype) {
  check_top_k(op, shape.top_k);
  if (shape.tokens > shape.capacity) {
    refuse(op, fmt::format("this rank has {} tokens, but the capacity is {}", shape.tokens,
                           shape.capacity));
  }
  if (shape.capacity > kMaxEntries / world / shape.top_k) {
    refuse(op, "ranks x capacity x top_k is above the limit of 2^28");
  }
  const std::size_t bytes = byte_count(op, shape.hidden, dtype);
  if (bytes > kMaxLaunchBytes) refuse(op, "a token is above the limit of 1 GiB");
  return bytes;
}

void check_row_count(OpName op, std::size_t rows) {
  if (rows > std::numeric_limits<int>::max()) refuse(op, "the limit is 2^31 - 1 grouped rows");
}

std::size_t packs_of(std::size_t row_bytes) { return (row_bytes + kPackBytes - 1) / kPackBytes; }

std::size_t tiles_of(std::size_t row_bytes) {
  constexpr std::size_t kTileBytes = std::size_t{kTilePacks} * kPackBytes;
  return (row_bytes + kTileBytes - 1) / kTileBytes;
}

TileArgs tile_args(OpName op, const Channel& channel, const MoeShape& shape,
                   std::size_t token_tiles) {
  if (shape.capacity * token_tiles > kMaxEntries) {
    refuse(op, "capacity x hidden is above the limit of 512 GiB");
  }
  return {.data = channel.sources,
          .flags = channel.sinks,
          .mailbox = channel.mailbox,
          .tokens = static_cast<u32>(shape.tokens),
          .capacity = static_cast<u32>(shape.capacity),
          .top_k = static_cast<u32>(shape.top_k),
          .token_tiles = static_cast<u32>(token_tiles)};
}

Plan within_tiles(const TileArgs& args, Plan grid) {
  grid.blocks = static_cast<int>(std::clamp<u32>(args.capacity * args.token_tiles, 1, grid.blocks));
  return grid;
}

Plan cut_into_pieces(TileArgs& args, Plan grid, std::size_t copies) {
  const std::size_t tiles = std::size_t{args.capacity} * args.token_tiles;
  const std::size_t fit = args.data.bank_packs / (kPipelineSlots * copies * kTilePacks);
  grid.blocks = static_cast<int>(std::min<std::size_t>(within_tiles(args, grid).blocks, fit));
  // Tiles go to the blocks in turn. With a common divisor, some would get only the short ones.
  while (std::cmp_greater(tiles, grid.blocks) && std::gcd(grid.blocks, args.token_tiles) != 1) {
    --grid.blocks;
  }
  args.piece_tiles = static_cast<u32>(std::min(share_of(tiles, grid.blocks, 1), fit / grid.blocks));
  return grid;
}

bool cut_into_shares(TileArgs& args, const Channel& channel, const Plan& grid,
                     std::size_t token_packs, bool mails_packs) {
  const std::size_t packs = args.capacity * token_packs;
  const std::size_t share = share_of(packs, grid.blocks, kRowGroup);
  const std::size_t flag_rows = share_of(args.capacity + grid.blocks, 1, kRowGroup);
  args.token_packs = static_cast<u32>(token_packs);
  args.flag_rows = static_cast<u32>(flag_rows);
  args.share_packs = static_cast<u32>(share);
  return token_packs != 0 && packs <= kMaxEntries && share / token_packs + 2 <= kMaxShareTokens &&
         flag_rows + (mails_packs ? packs : 0) <= channel.mailbox_rows();
}

Plan stand_in_for(const Plan& unfit, const Engine& engine, const Operation& op, Request request) {
  request.algorithm = unfit.method->stand_in;
  return plan(op, engine.topology, request);
}

void refuse_across_nodes(OpName op) {
  throw Error(ErrorCode::unsupported,
              fmt::format("{}: it works within a node, and this communicator spans several. "
                          "Communicator::split gives each node one of its own",
                          op.name));
}

void prepare(Engine& engine, Op op, DType dtype, const ReduceOptions& options) {
  if (engine.multinode) refuse_across_nodes(operation(op));
  prepare_within_node(engine, op, dtype, options);
}

}  // namespace jitccl::moe
