#pragma once

#include "collectives/mailed_slices.cuh"

namespace jitccl {

/// Each rank mails every slice to its owner, who mails the result to all: two trips, no barrier,
/// and 2 / World of the traffic of a plain push.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_push_two_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  MailedSlices<T, Op, World> slices(team, args, args.sources);
  auto& mailbox = slices.mailbox;
  const SpanOf<T> input(args.input, args.bytes);

  team.each_ahead(
      slices.cells(), [&](u32 n) { return input.get(slices.pack_of(n)); },
      [&](u32 n, Pack pack) { mailbox.send(mailbox.cell(n).peer, mailbox.cell(n).row, pack); });
  team.handshake();
  slices.reduce_and_share(
      [&](u32 i) { return mailbox.receive_from_peers(i, input.get(slices.own + i)); });
}

}  // namespace jitccl
