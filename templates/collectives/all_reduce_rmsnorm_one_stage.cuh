#pragma once

#include "collectives/block_norm.cuh"

namespace jitccl {

/// Each rank reads every input whole, and normalises the sum.
template <class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_one_stage(const NormArgs& args) {
  Team<World> team(args.sum.team, args.poison, sizeof args - sizeof args.poison);
  const BlockNorm<T, World> norm(team, args);
  const Window& sources = args.sum.sources;

  norm.stage_input();
  // Peers may still be producing their inputs.
  if (!team.barrier(Phase::entry, ordering_of(sources))) return;
  norm.template normalize<(World <= 2 ? 2 : 1)>(
      [&](u32 i) {
        return from_each_rank<World>([&](int rank) { return load(team.at(sources, rank, i)); });
      },
      [](const Packs<World>& all) { return reduce_in_rank_order<T, Sum>(all); });
  // No rank may reuse its input while a peer still reads it. A staged copy outlives the next call.
  if (!is_staged(sources)) team.barrier(Phase::exit, Ordering::relaxed);
}

}  // namespace jitccl
