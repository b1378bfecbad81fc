#pragma once

#include "collectives/pieces.cuh"

namespace jitccl {

/// Each rank mails its whole input to every peer, and reduces what arrives: one trip, no barrier.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_push(const CollectiveArgs& args) {
  SpanOf<T> input(args.input, args.bytes);
  SpanOf<T> output(args.output, args.bytes);
  // The call is so short that its address arithmetic counts.
  input.settle();
  output.settle();
  const u32 packs = settled(input.packs());
  const auto routes = early_routes<World>(args);
  Team<World> team(args);
  MailboxOf<T, World> mailbox(team, routes);

  team.each_ahead(
      packs, [&](u32 i) { return input.get(i); },
      [&](u32 i, Pack pack) { mailbox.send_to_peers(i, pack); });
  team.handshake();
  team.each(
      packs, [&](u32 i) { return mailbox.receive_from_peers(i, input.get(i)); },
      [&](u32 i, const Packs<World>& all) { output.put(i, result_of<T, Op>(args, i, all)); });
}

}  // namespace jitccl
