#pragma once

#include "collectives/moe_dispatch.cuh"

namespace jitccl {

/// Stores each of this rank's rows in its slot of the `outputs` that need it.
template <int World>
JITCCL_DEVICE void write_rows(Team<World>& team, const DispatchArgs& args, const Payload& payload,
                              const Window& outputs) {
  const auto token_of = [&](u32 n) { return n / kTileLanes / payload.tiles; };
  team.each(
      args.tokens * payload.tiles * kTileLanes,
      [&](u32 n) { return TokenRoutes<World>(team, args).receivers_of(token_of(n)); },
      [&](u32 n, u32 receivers) {
        const u32 token = token_of(n);
        const u32 column = (n / kTileLanes - token * payload.tiles) * kTilePacks + n % kTileLanes;
        const auto input = row_of<u8>(payload.input, token, payload.row_bytes);
        Packs<kTileDepth> data;
#pragma unroll
        for (u32 k = 0; k < kTileDepth; ++k) data.of[k] = input.get(column + k * kTileLanes);
#pragma unroll 1
        for (u32 turn = 0; turn < World; ++turn) {
          // Neighbouring waves start at different peers, which keeps all links busy.
          const u32 peer = (turn + n / kTileLanes + team.rank()) % World;
          if ((receivers >> peer & 1) == 0) continue;
          const auto row = row_of<u8>(outputs.base[peer], team.rank() * args.capacity + token,
                                      payload.row_bytes);
#pragma unroll
          for (u32 k = 0; k < kTileDepth; ++k) row.put(column + k * kTileLanes, data.of[k]);
        }
      });
}

/// Only the routing passes through staging memory.
template <int World>
JITCCL_DEVICE void dispatch_to_outputs(Team<World>& team, const DispatchArgs& args) {
  const TokenRoutes<World> routes(team, args);
  const u32 entries = args.capacity * args.top_k;
  const auto staged = [&](int sender, int receiver, u32 entry) {
    return team.at(args.flags, receiver, sender * entries + entry);
  };
  team.each(
      entries, [&](u32 entry) { return routes.sent(entry); },
      [&](u32 entry, Route route) {
#pragma unroll
        for (int peer = 0; peer < World; ++peer) {
          store(staged(team.rank(), peer, entry), route.packed());
        }
      });
  // Peers may still be reading their outputs.
  if (!team.early_barrier()) return;
#pragma unroll 1
  for (u32 k = 0; k < 2; ++k) {
    write_rows(team, args, args.payloads[k], k == 0 ? args.data : args.scale_outputs);
  }
  // Every peer's tokens and routing must have landed.
  team.exit_barrier(Ordering::release);
  if (!team.vote()) return;
  team.each(
      entries,
      [&](u32 entry) {
        return from_each_rank<World>(
            [&](int peer) { return load(staged(peer, team.rank(), entry)); });
      },
      [&](u32 entry, const Packs<World>& arrivals) {
#pragma unroll
        for (int peer = 0; peer < World; ++peer) {
          routes.keep(peer * entries + entry, Route::of(arrivals.of[peer]));
        }
      });
}

/// Each rank writes its tokens into the outputs of the ranks that need them, or into their staging
/// memory.
template <int World>
JITCCL_DEVICE void moe_dispatch_write(const DispatchArgs& args) {
  Team<World> team(args.team, args.poison);
  is_staged(args.data) ? Dispatch<World, /*Writes=*/true>(team, args).run()
                       : dispatch_to_outputs(team, args);
  group_if_asked(team, args);
}

}  // namespace jitccl
