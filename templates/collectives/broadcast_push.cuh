#pragma once

#include "collectives/pieces.cuh"

namespace jitccl {

/// The root mails its input to every peer: one trip, no barrier. Without an output, it keeps none.
template <int World, bool IsLink = false>
JITCCL_DEVICE void broadcast_push(const CollectiveArgs& args) {
  const auto routes = early_routes<World>(args);
  Team<World> team(args, IsLink);
  Mailbox<World, true> mailbox(team, routes);
  const Span<u8> input(args.input, args.bytes);
  const Span<u8> output(args.output, args.bytes);
  const bool is_root = team.rank() == args.root;

  team.each(
      is_root ? input.packs() : 0, [&](u32 i) { return input.get(i); },
      [&](u32 i, Pack pack) {
        mailbox.send_to_peers(i, pack);
        if (args.output != nullptr) output.put(i, pack);
      });
  team.handshake();
  team.each(
      is_root ? 0 : output.packs(), [&](u32 i) { return mailbox.receive(args.root, i); },
      [&](u32 i, Pack pack) { output.put(i, pack); });
}

}  // namespace jitccl
