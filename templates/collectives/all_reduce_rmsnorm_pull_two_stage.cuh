#pragma once

#include "collectives/block_norm.cuh"
#include "collectives/pulled_sums.cuh"

namespace jitccl {

/// all_reduce_pull_two_stage, with the norm applied on every rank by the block that reads the sums.
template <class Input, class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_pull_two_stage(const NormArgs& args) {
  Team<World> team(args.sum.team, args.poison);
  PulledSums<T, Sum, World, Input> sums(team, args.sum, packs_of_share(args, team.block()));

  sums.run([&] {
    normalize_share<T, kNormBatch>(
        team, args, team.block(), [&](u32 n) { return sums.peek(n); },
        [&](u32 n, Pack peeked) { return sums.await(n, peeked); });
  });
}

}  // namespace jitccl
