#pragma once

#include "collectives/moe_dispatch.cuh"

namespace jitccl {

/// Each rank reads the tokens that it needs from their sources' staging memory.
template <int World>
JITCCL_DEVICE void moe_dispatch_one_stage(const DispatchArgs& args) {
  Team<World> team(args.team, args.poison);
  Dispatch<World, /*Writes=*/false>(team, args).run();
  group_if_asked(team, args);
}

}  // namespace jitccl
