#pragma once

#include "collectives/pieces.cuh"

namespace jitccl {

/// Each rank writes every slice of its input to that slice's owner, who writes the result to every
/// output. Nothing is read from a peer, which suits links where writes are the cheaper.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_write(const CollectiveArgs& args) {
  Team<World> team(args);
  const SpanOf<T> input(args.input, args.bytes);
  const Slices slices(input.packs(), World);

  // All peers at once, or some links of a mesh would idle.
  copy_slices<(World > 4 ? 8 : 4)>(
      team, slices, [&](int owner, u32 i) { return input.get(slices.start(owner) + i); },
      [&](int owner, u32 i, Pack pack) {
        store(team.at(args.sources, owner, slices.start(team.rank()) + i), pack);
      });
  // Every rank's part of this rank's slice must have landed.
  if (!team.barrier(Phase::entry, Ordering::release)) return;
  reduce_and_share<T, Op>(team, args, slices, [&](int rank, u32 i) {
    return load_once(team.at(args.sources, team.rank(), slices.start(rank) + i));
  });
  collect_slices<T>(team, args, slices);
}

}  // namespace jitccl
