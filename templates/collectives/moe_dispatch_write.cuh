#pragma once

#include "collectives/moe_dispatch.cuh"

namespace jitccl {

/// Each rank writes its tokens into the staging memory of the ranks that need them.
template <int World>
JITCCL_DEVICE void moe_dispatch_write(const DispatchArgs& args) {
  Team<World> team(args.team, args.poison);
  Dispatch<World, /*Writes=*/true>(team, args).run();
}

}  // namespace jitccl
