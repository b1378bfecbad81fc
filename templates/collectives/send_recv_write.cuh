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
  if (is_staged(args.sinks)) {
    pass_message(team, args.sinks.base[1], args.sinks.bank_packs,
                 {sends ? const_cast<void*>(args.input) : args.output, args.bytes, 0});
    return;
  }
  const Span<u8> input(args.input, args.bytes);

  // The receiver may still be reading its output.
  if (!team.barrier(Phase::entry, Ordering::relaxed)) return;
  team.each<6>(
      sends ? input.packs() : 0, [&](u32 i) { return input.get(i); },
      [&](u32 i, Pack pack) { store(args.sinks.base[1] + i, pack); });
  // The data must have landed.
  team.barrier(Phase::exit, Ordering::release);
}

}  // namespace jitccl
