#pragma once

#include "collectives/pieces.cuh"

namespace jitccl {

/// Each rank reads one slice of the root's input, and writes it to every output. That spreads the
/// work, and the traffic, over all ranks.
template <int World>
JITCCL_DEVICE void broadcast_two_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  const Slices slices(ceil_div(args.bytes, kPackBytes), World);

  const bool stages = team.rank() == args.root && args.input != team.at(args.sources, args.root, 0);
  if (stages) stage_input<u8>(team, args, slices);
  // The root may still be producing its input, and peers reading their outputs.
  if (!team.barrier(Phase::entry, stages ? Ordering::release : Ordering::relaxed)) return;
  const u32 start = slices.start(team.rank());
  team.template each<4>(
      slices.count(team.rank()),
      [&](u32 i) { return load_once(team.at(args.sources, args.root, start + i)); },
      [&](u32 i, Pack pack) { store_on_each_rank(team, args.sinks, start + i, pack); });
  collect_slices<u8>(team, args, slices);
}

}  // namespace jitccl
