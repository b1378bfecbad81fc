#pragma once

#include "collectives/exchange.cuh"

namespace jitccl {

/// Each rank mails every peer its share: one trip, no barrier. A thread serves one peer.
template <class Pattern, int World>
JITCCL_DEVICE void exchange_push(const CollectiveArgs& args) {
  const auto routes = early_routes<World>(args);
  Team<World> team(args);
  Mailbox<World, true> mailbox(team, routes);
  const Pattern input(args);
  const Parts<u8> output(args.output, args);
  const u32 cells = World * ceil_div(args.bytes, kPackBytes * kRowGroup) * kRowGroup;
  const auto peer = [](u32 n) { return static_cast<int>(n / kRowGroup % World); };
  const auto row = [](u32 n) { return n / (kRowGroup * World) * kRowGroup + n % kRowGroup; };

  team.each(
      cells, [&](u32 n) { return input.get(peer(n), row(n)); },
      [&](u32 n, Pack pack) {
        peer(n) == team.rank() ? output.put(peer(n), row(n), pack)
                               : mailbox.send(peer(n), row(n), pack);
      });
  team.handshake();
  team.each(
      cells,
      [&](u32 n) { return peer(n) == team.rank() ? Pack{} : mailbox.receive(peer(n), row(n)); },
      [&](u32 n, Pack pack) {
        if (peer(n) != team.rank()) output.put(peer(n), row(n), pack);
      });
}

}  // namespace jitccl
