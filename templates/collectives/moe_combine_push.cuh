#pragma once

#include "collectives/expert_results.cuh"

namespace jitccl {

/// A pack that starts with this word stands for no result. To every float it is a NaN, so a result
/// that starts with it can travel as another NaN.
inline constexpr u32 kNoResult = Lamport<false>::kEscapeWord - 1;

/// Each rank mails every slot's result to the token's rank, who adds what arrives: one trip, no
/// barrier. Empty slots are mailed too, which spares the wait for a flag.
template <class T, int World>
JITCCL_DEVICE void moe_combine_push(const CombineArgs& args) {
  using Results = ExpertResults<T, World>;
  Team<World> team(args.team, args.poison);
  const Results results(team, args);
  Mailbox<World, false> mailbox(team, args.mailbox);
  const u32 rows = ceil_div(args.capacity * args.token_packs, kRowGroup) * kRowGroup;
  const auto result_for = [&](Cell to) {
    const u32 token = to.row / args.token_packs;
    const u32 column = to.row - token * args.token_packs;
    if (token >= args.capacity) return Pack{{kNoResult}};
    const u32 slot = to.peer * args.capacity + token;
    Pack pack = results.is_grouped() ? Pack{} : results.row(slot).get(column);
    const u32 experts = results.experts_of(slot);
    if (results.is_grouped()) {
      pack = weighted_sums<T, 4, 1>(team, args.experts, slot, experts, column).of[0];
    }
    if (pack.word[0] == kNoResult) ++pack.word[0];
    if (experts == 0) pack.word[0] = kNoResult;
    return pack;
  };

  team.each(
      (World - 1) * rows, [&](u32 n) { return result_for(mailbox.cell(n)); },
      [&](u32 n, Pack pack) { mailbox.send(mailbox.cell(n).peer, mailbox.cell(n).row, pack); });
  team.handshake();
  team.each(
      rows, [&](u32 i) { return mailbox.receive_from_peers(i, result_for({team.rank(), i})); },
      [&](u32 i, const Packs<World>& all) {
        const u32 token = i / args.token_packs;
        results.keep_sum(token, i - token * args.token_packs,
                         Results::terms([&](int rank) { return all.of[rank].word[0] != kNoResult; },
                                        [&](int rank) { return all.of[rank]; }));
      });
}

}  // namespace jitccl
