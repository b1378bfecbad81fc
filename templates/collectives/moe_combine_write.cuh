#pragma once

#include "collectives/moe_combine.cuh"

namespace jitccl {

/// Each rank writes its results into the staging memory of the tokens' ranks.
template <class T, int World>
JITCCL_DEVICE void moe_combine_write(const CombineArgs& args) {
  Team<World> team(args.team, args.poison);
  Combine<T, World, /*Writes=*/true>(team, args).run();
}

}  // namespace jitccl
