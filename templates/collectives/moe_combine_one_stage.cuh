#pragma once

#include "collectives/moe_combine.cuh"
#include "collectives/token_share.cuh"

namespace jitccl {

template <class T, int World>
JITCCL_DEVICE void combine_from_inputs(Team<World>& team, const CombineArgs& args) {
  using Results = ExpertResults<T, World>;
  const Results results(team, args);
  Mailbox<World, false> mailbox(team, args.mailbox);
  const TokenShare<World, false> share(team, mailbox, args);
  share.announce(
      [&](int peer, u32 token) { return results.experts_of(peer * args.capacity + token) != 0; });
  // Peers may still be producing their inputs.
  if (!team.early_barrier() || !share.await_senders()) return;

  const u64 own_slots = u64{args.capacity} * args.token_packs * team.rank() + share.packs.first;
  const auto token_of = [&](u32 i) { return (share.packs.first + i) / args.token_packs; };
  team.template each_in_block<(World <= 2 ? 3 : kRowsInFlight<World>)>(
      share.packs.count,
      [&](u32 i) {
        const u32 senders = share.senders_of(token_of(i));
        return Results::terms(
            [&](int rank) { return (senders >> rank & 1) != 0; },
            [&](int rank) { return load_once(args.data.base[rank] + own_slots + i); });
      },
      [&](u32 i, const Results::Terms& terms) {
        const u32 token = token_of(i);
        results.keep_sum(token, share.packs.first + i - token * args.token_packs, terms);
      });
  // No rank may reuse its input while a peer still reads it.
  team.exit_barrier(Ordering::relaxed);
}

/// Each rank reads its tokens' results from the peers' inputs, or else from their staging memory.
template <class T, int World>
JITCCL_DEVICE void moe_combine_one_stage(const CombineArgs& args) {
  Team<World> team(args.team, args.poison);
  is_staged(args.data) ? Combine<T, World, /*Writes=*/false>(team, args).run()
                       : combine_from_inputs<T>(team, args);
}

}  // namespace jitccl
