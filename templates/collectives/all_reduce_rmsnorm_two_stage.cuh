#pragma once

#include "collectives/block_norm.cuh"
#include "collectives/staged_sums.cuh"

namespace jitccl {

/// Each rank sums a share of every piece into its own staging memory. Then every rank reads all
/// sums from there and normalises them, so they never go to an output and back.
template <class Input, class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_two_stage(const NormArgs& args) {
  Team<World> team(args.sum.team, args.poison);
  StagedSums<T, Sum, World, Input> sums(team, args.sum, args.block_rows * args.row_packs);

  sums.pipeline.run(
      [&](Piece piece) { sums.scatter(piece); },
      [&](Piece piece) {
        sums.reduce(piece, [&](u32 row, u32 /*index*/, Pack sum) {
          store(sums.result(piece, {team.rank(), row}), sum);
        });
      },
      [&](Piece piece) {
        normalize_share<T, kNormBatch>(
            team, args, piece.number,
            [&](u32 n) { return load(sums.result(piece, Stripes<World>::owner_of(n))); },
            [](u32 /*n*/, Pack sum) { return sum; });
      });
}

}  // namespace jitccl
