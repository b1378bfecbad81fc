#pragma once

#include "collectives/pieces.cuh"

namespace jitccl {

/// Each rank reads every input whole.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_one_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  const SpanOf<T> input(args.input, args.bytes);
  const SpanOf<T> output(args.output, args.bytes);

  if (is_staged(args.sources)) {
    team.template each<4>(
        input.packs(), [&](u32 i) { return input.get(i); },
        [&](u32 i, Pack pack) { store(team.at(args.sources, team.rank(), i), pack); });
  }
  // Peers may still be producing their inputs.
  if (!team.barrier(Phase::entry, ordering_of(args.sources))) return;
  team.template each<kRowsInFlight<World>>(
      input.packs(),
      [&](u32 i) {
        return from_each_rank<World>(
            [&](int rank) { return load(team.at(args.sources, rank, i)); });
      },
      [&](u32 i, const Packs<World>& packs) { output.put(i, result_of<T, Op>(args, i, packs)); });
  // No rank may reuse its input while a peer still reads it. A staged copy outlives the next call.
  if (!is_staged(args.sources)) team.barrier(Phase::exit, Ordering::relaxed);
}

}  // namespace jitccl
