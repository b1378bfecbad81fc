#pragma once

#include "batch_abi.cuh"
#include "collectives/span.cuh"
#include "sync/team.cuh"

namespace jitccl {

/// Passes a message through the link's two banks in turn. The sender fills one while the receiver
/// empties the other, so a step needs only one barrier.
JITCCL_DEVICE bool pass_message(Team<2>& team, Pack* staging, u32 bank_packs,
                                const Poison& message) {
  const bool sends = team.rank() == 0;
  const u32 room = bank_packs * kPackBytes;
  u64 done = 0;
#pragma unroll 1
  for (u32 step = 0;; ++step) {
    const u32 bytes = message.bytes - done < room ? static_cast<u32>(message.bytes - done) : room;
    const Span<u8> piece(static_cast<u8*>(message.data) + done, bytes);
    Pack* const bank = staging + (team.bank() + step) % 2 * bank_packs;
    team.each<4>(
        sends ? piece.packs() : 0, [&](u32 i) { return piece.get(i); },
        [&](u32 i, Pack pack) { store(bank + i, pack); });
    // This piece must have landed, and the one before it must have been taken out.
    const Phase later = step % 2 == 1 ? Phase::exit : Phase::last;
    if (!team.barrier(step == 0 ? Phase::entry : later, Ordering::release)) return false;
    team.each<4>(
        sends ? 0 : piece.packs(), [&](u32 i) { return load(bank + i); },
        [&](u32 i, Pack pack) { piece.put(i, pack); });
    done += bytes;
    // The link's next call writes the other bank at once, so the last step must not use that one.
    if (done == message.bytes && step % 2 == 0) return true;
  }
}

/// Each link has blocks of its own, so none waits for another. Each message is a call of its link,
/// so the peer may divide the same messages into other batches.
JITCCL_DEVICE void send_recv_batch(const BatchArgs& args) {
  const BatchLink& link = args.links[block_index() / args.links[0].team.blocks];
  const Outputs outputs(args.messages + link.first_message,
                        link.team.rank == 0 ? 0 : link.messages);
  Team<2> team(link.team, outputs, /*is_link=*/true);
  team.use_fingerprints(args.fingerprints + link.first_message);
#pragma unroll 1
  for (u32 k = link.first_message; k < link.first_message + link.messages; ++k) {
    if (k != link.first_message) team.start_next_call();
    if (!pass_message(team, link.staging, link.bank_packs, args.messages[k])) return;
  }
}

}  // namespace jitccl

JITCCL_KERNEL(jitccl::kMaxThreads, 2) jitccl_batch(JITCCL_ARGS(jitccl::BatchArgs) args) {
  jitccl::send_recv_batch(args);
}
