#pragma once

#include "collectives/parts.cuh"
#include "collectives/pieces.cuh"

namespace jitccl {

/// Each rank reads its part of every input.
template <class T, class Op, int World>
JITCCL_DEVICE void reduce_scatter_one_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  const Parts<T> input(args.input, args);
  const u32 row = args.output_row_packs;
  const SpanOf<T> output(args.output, row == 0 ? args.bytes : kMaxLaunchBytes);
  const Slices parts(World * ceil_div(args.bytes, kPackBytes), World);
  const bool staged = is_staged(args.sources);

  if (staged) {
    copy_slices(
        team, parts, [&](int owner, u32 i) { return input.get(owner, i); },
        [&](int owner, u32 i, Pack pack) {
          store(team.at(args.sources, team.rank(), parts.start(owner) + i), pack);
        });
  }
  // Peers may still be producing their inputs.
  if (!team.barrier(Phase::entry, ordering_of(args.sources))) return;
  team.template each<kRowsInFlight<World>>(
      parts.size,
      [&](u32 i) {
        const u64 place = staged ? parts.start(team.rank()) + i : input.position(team.rank(), i);
        return from_each_rank<World>(
            [&](int rank) { return load_once(team.at(args.sources, rank, 0) + place); });
      },
      [&](u32 i, const Packs<World>& packs) {
        const u32 at = row == 0 ? i : i / row * static_cast<u32>(args.pitch / kPackBytes) + i % row;
        output.put(at, result_of<T, Op>(args, i, packs));
      });
  // No rank may reuse its input while a peer still reads it. A staged copy outlives the next call.
  if (!staged) team.barrier(Phase::exit, Ordering::relaxed);
}

}  // namespace jitccl
