#pragma once

#include "collectives/pieces.cuh"
#include "collectives/send_recv_batch.cuh"

namespace jitccl {

/// Some blocks write the input into the receiver's output, or into its staging memory. The others
/// wait for the same from the sender.
JITCCL_DEVICE void send_recv_write(const LinkArgs& both) {
  const bool sends = block_index() < both.send.team.blocks;
  const CollectiveArgs& args = sends ? both.send : both.receive;
  Team<2> team(args, /*is_link=*/true);
  const Span<u8> input(args.input, args.bytes);
  const Span<u8> output(args.output, args.bytes);
  const bool staged = is_staged(args.sinks);

  // The receiver may still be reading its output.
  if (!staged && !team.barrier(Phase::entry, Ordering::relaxed)) return;
  team.each<6>(
      sends ? input.packs() : 0, [&](u32 i) { return input.get(i); },
      [&](u32 i, Pack pack) { store(team.at(args.sinks, 1, i), pack); });
  // The data must have landed.
  if (!team.barrier(staged ? Phase::entry : Phase::exit, Ordering::release) || !staged) return;
  team.each<4>(
      sends ? 0 : output.packs(), [&](u32 i) { return load(team.at(args.sinks, 1, i)); },
      [&](u32 i, Pack pack) { output.put(i, pack); });
}

}  // namespace jitccl
