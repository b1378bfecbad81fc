#pragma once

#include "collectives/staged_sums.cuh"
#include "sync/tile_scheduler.cuh"

namespace jitccl {

/// Each rank reads its slice of every input, and writes the result to every output. If it cannot
/// reach those buffers, it is sent the terms and the others read its results, which saves copies.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_two_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  if (is_staged(args.sources) || is_staged(args.sinks)) {
    StagedSums<T, Op, World>::template all_reduce</*Writes=*/false>(team, args);
    return;
  }
  const Slices slices(args.bytes / kPackBytes, World);
  const auto terms = [&](u32 i) { return load_directly<World>(args.sources, i); };
  const auto share = [&](u32 i, const Packs<World>& all) {
    store_on_each_rank<World>(args.sinks, i, result_of<T, Op>(args, i, all));
  };

  // Peers may still be producing their inputs, or reading their outputs.
  if (!team.early_barrier()) return;
  TileScheduler<World, (World < 2 ? 4 : 8 / World)> tickets(team, slices.total);
  if (tickets.is_worthwhile()) {
    tickets.each(terms, share);
  } else {
    const u32 start = slices.start(team.rank());
    team.template each<kRowsInFlight<World>>(
        slices.count(team.rank()), [&](u32 i) { return terms(start + i); },
        [&](u32 i, const Packs<World>& all) { share(start + i, all); });
  }
  // No rank may read its results, or reuse its input, until all have finished.
  team.exit_barrier(Ordering::release);
}

}  // namespace jitccl
