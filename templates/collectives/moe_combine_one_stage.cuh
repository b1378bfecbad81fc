#pragma once

#include "collectives/moe_combine.cuh"

namespace jitccl {

/// Each rank reads its tokens' results from the peers' inputs, or else from their staging memory.
template <class T, int World>
JITCCL_DEVICE void moe_combine_one_stage(const CombineArgs& args) {
  Team<World> team(args.team, args.poison);
  Combine<T, World, /*Writes=*/false> combine(team, args);
  if (is_staged(args.data)) return combine.run_staged();

  const Piece all_tiles{team.block(), team.block()};
  combine.announce(all_tiles);
  // Peers may still be producing their inputs, and have yet to say which slots have results.
  if (!team.barrier(Phase::entry, Ordering::release)) return;
  combine.add(all_tiles, [&](TileLane at, int sender) {
    const u64 slot = team.rank() * args.capacity + at.token;
    return args.data.base[sender] + (slot * combine.row_packs() + at.column(0));
  });
  // No rank may reuse its input while a peer still reads it.
  team.barrier(Phase::exit, Ordering::relaxed);
}

}  // namespace jitccl
