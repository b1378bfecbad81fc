#pragma once

#include "collectives/block_norm.cuh"

namespace jitccl {

/// The ranks own a block's rows in Stripes. Each mails its packs to their owners, who mail the sums
/// to all. The block then has whole rows to normalise.
template <class Input, class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_push_two_stage(const NormArgs& args) {
  using Owners = Stripes<World>;
  constexpr bool kKeepsOwnTerms = !kSame<Input, PlainInput>;  // Then they take work to make.
  const Stretch share = packs_of_share(args, block_index());
  // The block's first rows in the mailbox.
  const u32 terms = rows_of_share(args, block_index()).first * Owners::rows_of(args.row_packs);
  const u32 sums = terms + args.tokens * Owners::rows_of(args.row_packs);
  Team<World> team(args.sum.team, args.poison);
  MailboxOf<T, World> mailbox(team, args.sum.sources);
  const auto input = Input::template of<T>(team, args.sum);
  // A mailbox has no column for its own rank.
  const auto own_sum = [&](u32 row) { return team.at(args.sum.sinks, team.rank(), terms + row); };

  team.template each_of_first<Input::template kPacks<2>>(
      thread_count(), share.count, [&](u32 n) { return input.get(share.first + n); },
      [&](u32 n, Pack pack) {
        const Cell cell = Owners::owner_of(n);
        if (cell.peer != team.rank()) mailbox.send(cell.peer, terms + cell.row, pack);
        if (kKeepsOwnTerms && cell.peer == team.rank()) store(own_sum(cell.row), pack);
      });
  team.handshake();
  team.each_of_first(
      thread_count(), Owners::rows_of(share.count),
      [&](u32 row) { return Owners::pack_of({team.rank(), row}); },
      [&](u32 row, u32 n) {
        if (n >= share.count) return;
        const Pack own = kKeepsOwnTerms ? load(own_sum(row)) : input.get(share.first + n);
        const Pack sum = reduce_in_rank_order<T, Sum>(mailbox.receive_from_peers(terms + row, own));
        if (team.waiter().healthy()) mailbox.send_to_peers(sums + row, sum);
        store(own_sum(row), sum);
      });
  team.sync_block();
  normalize_share<T, kNormBatch>(
      team, args, team.block(),
      [&](u32 n) {
        const auto [owner, row] = Owners::owner_of(n);
        return owner == team.rank() ? load(own_sum(row)) : mailbox.look_at_peer(owner, sums + row);
      },
      [&](u32 n, Pack seen) {
        const auto [owner, row] = Owners::owner_of(n);
        return owner == team.rank() ? seen : mailbox.receive(owner, sums + row, seen);
      });
}

}  // namespace jitccl
