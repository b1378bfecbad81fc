#pragma once

#include "collectives/block_norm.cuh"
#include "collectives/pulled_sums.cuh"

namespace jitccl {

/// Each rank reads every input whole, and normalises the sum.
template <class Input, class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_one_stage(const NormArgs& args) {
  Team<World> team(args.sum.team, args.poison);
  const Window& sources = args.sum.sources;

  if (!await_inputs<T, Input>(team, args.sum, packs_of_share(args, team.block()))) return;
  team.sync_block();  // Counting the call now frees its registers.
  normalize_share<T, (World <= 2 ? kNormBatch : 1)>(
      team, args, team.block(),
      [&](u32 n) {
        return load_from_each_rank(team, sources, packs_of_share(args, team.block()).first + n);
      },
      [](u32 /*n*/, const Packs<World>& all) { return reduce_in_rank_order<T, Sum>(all); });
  // No rank may reuse its input while a peer still reads it. A staged copy outlives the next call.
  if (!is_staged(sources)) team.exit_barrier(Ordering::relaxed);
}

}  // namespace jitccl
