#pragma once

#include "collectives/parts.cuh"
#include "collectives/pieces.cuh"

namespace jitccl {

/// Each rank mails every part to its owner, who reduces what arrives: one trip, no barrier.
template <class T, class Op, int World>
JITCCL_DEVICE void reduce_scatter_push(const CollectiveArgs& args) {
  const auto routes = early_routes<World>(args);
  Team<World> team(args);
  MailboxOf<T, World> mailbox(team, routes);
  const Parts<T> input(args.input, args);
  const SpanOf<T> output(args.output, args.bytes);
  const u32 rows = ceil_div(output.packs(), kRowGroup) * kRowGroup;

  team.each_ahead(
      (World - 1) * rows,
      [&](u32 n) { return input.get(mailbox.cell(n).peer, mailbox.cell(n).row); },
      [&](u32 n, Pack pack) { mailbox.send(mailbox.cell(n).peer, mailbox.cell(n).row, pack); });
  team.handshake();
  team.each(
      rows, [&](u32 i) { return mailbox.receive_from_peers(i, input.get(team.rank(), i)); },
      [&](u32 i, const Packs<World>& all) { output.put(i, result_of<T, Op>(args, i, all)); });
}

}  // namespace jitccl
