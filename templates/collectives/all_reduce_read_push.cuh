#pragma once

#include "collectives/mailed_slices.cuh"

namespace jitccl {

/// Each rank reads its slice of every input, and mails the result to all. A result also says that
/// its inputs have been read, so the end needs neither a barrier nor a fence.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_read_push(const CollectiveArgs& args) {
  Team<World> team(args);
  MailedSlices<T, Op, World> slices(team, args, args.sinks);
  const u32 packs = ceil_div(args.bytes, kPackBytes);

  if (is_staged(args.sources)) stage_input<T>(team, args, Slices(World * slices.rows, World));
  // Peers may still be producing their inputs.
  const Ordering ordering = is_staged(args.sources) ? Ordering::release : Ordering::relaxed;
  if (!team.barrier(Phase::entry, ordering)) return;
  slices.reduce_and_share([&](u32 i) {
    if (slices.own + i >= packs) return Packs<World>{};
    return load_from_each_rank(team, args.sources, slices.own + i);
  });
}

}  // namespace jitccl
