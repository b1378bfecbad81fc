#pragma once

#include "sync/roll_call.cuh"
#include "sync/team.cuh"

namespace jitccl {

/// Ends once every rank's stream has reached it.
template <int World>
JITCCL_DEVICE void barrier(const CollectiveArgs& args) {
  Team<World> team(args.team);
  team.greet();
}

}  // namespace jitccl
