#pragma once

#include "collectives/staged_sums.cuh"

namespace jitccl {

/// Each rank writes every slice of its input to that slice's owner, who writes the result to every
/// output. Nothing is read from a peer, which suits links where writes are the cheaper.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_write(const CollectiveArgs& args) {
  Team<World> team(args);
  StagedSums<T, Op, World>::template all_reduce</*Writes=*/true>(team, args);
}

}  // namespace jitccl
