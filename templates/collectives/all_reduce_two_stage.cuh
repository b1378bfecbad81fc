#pragma once

#include "collectives/pieces.cuh"
#include "sync/tile_scheduler.cuh"

namespace jitccl {

/// Each rank reads its slice of every input, and writes the result to every output.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_two_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  const Slices slices(ceil_div(args.bytes, kPackBytes), World);

  if (is_staged(args.sources)) stage_input<T>(team, args, slices);
  // Peers may still be producing their inputs, or reading their outputs.
  if (!team.barrier(Phase::entry, ordering_of(args.sources))) return;
  TileScheduler<World, kRowsInFlight<World>> tickets(team, slices.total);
  if (!is_staged(args.sources) && !is_staged(args.sinks) && tickets.is_worthwhile()) {
    tickets.each(
        [&](u32 i) {
          return from_each_rank<World>(
              [&](int rank) { return load(team.at(args.sources, rank, i)); });
        },
        [&](u32 i, const Packs<World>& packs) { share_result<T, Op>(team, args, i, packs); });
  } else {
    reduce_and_share<T, Op>(team, args, slices, [&](int rank, u32 i) {
      return load_once(team.at(args.sources, rank, slices.start(team.rank()) + i));
    });
  }
  collect_slices<T>(team, args, slices);
}

}  // namespace jitccl
