#pragma once

#include "collectives/exchange.cuh"

namespace jitccl {

/// Each rank writes every peer's share into that peer's output, or into its staging memory.
template <class Pattern, int World>
JITCCL_DEVICE void exchange_write(const CollectiveArgs& args) {
  Team<World> team(args);
  const Pattern input(args);
  const Parts<u8> output(args.output, args);
  const Slices parts(World * ceil_div(args.bytes, kPackBytes), World);
  const bool staged = is_staged(args.sinks);
  const auto deliver = [&](int peer, u32 i, Pack pack) {
    const u64 place = staged ? parts.start(team.rank()) + i : output.position(team.rank(), i);
    store(team.at(args.sinks, peer, 0) + place, pack);
  };

  // Peers may still be reading their outputs.
  if (!staged && !team.barrier(Phase::entry, Ordering::relaxed)) return;
  if constexpr (kSame<Pattern, AllGather>) {
    team.template each<4>(
        parts.size, [&](u32 i) { return input.get(0, i); },
        [&](u32 i, Pack pack) {
#pragma unroll
          for (int peer = 0; peer < World; ++peer) deliver(peer, i, pack);
        });
  } else {
    copy_slices<(World > 2 ? 8 : 4)>(
        team, parts, [&](int peer, u32 i) { return input.get(peer, i); }, deliver);
  }
  // Every peer's share must have landed.
  if (!team.barrier(staged ? Phase::entry : Phase::exit, Ordering::release) || !staged) return;
  copy_slices(
      team, parts,
      [&](int peer, u32 i) {
        return load(team.at(args.sinks, team.rank(), parts.start(peer) + i));
      },
      [&](int peer, u32 i, Pack pack) { output.put(peer, i, pack); });
}

}  // namespace jitccl
