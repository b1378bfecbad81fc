#pragma once

#include "collectives/norm.cuh"

namespace jitccl {

/// all_reduce_push_two_stage, with the norm applied on every rank by the thread that has the sum.
template <class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_push_two_stage(const NormArgs& args) {
  Team<World> team(args.sum.team);
  MailboxOf<T, World> mailbox(team, args.sum.sources);
  Norm<T, World> norm(team, args);
  const u32 rows = ceil_div(norm.positions(), World * kWaveSize) * kWaveSize;
  const u32 own = team.rank() * rows;
  const u32 foreign = (World - 1) * rows;
  const auto position = [&](u32 n) { return mailbox.cell(n).peer * rows + mailbox.cell(n).row; };

  team.each(
      foreign, [&](u32 n) { return norm.input(norm.spot(position(n))); },
      [&](u32 n, Pack pack) { mailbox.send(mailbox.cell(n).peer, mailbox.cell(n).row, pack); });
  team.greet();
  team.each_in_step(
      rows,
      [&](u32 i) {
        const auto at = norm.spot(own + i);
        return WithResidual<Packs<World>>{norm.residual(at),
                                          mailbox.receive_from_peers(i, norm.input(at))};
      },
      [&](u32 i, const WithResidual<Packs<World>>& all) {
        const Pack sum = reduce_in_rank_order<T, Sum>(all.value);
        if (team.watch().healthy()) mailbox.send_to_peers(rows + i, sum);
        norm.accumulate(norm.spot(own + i), sum, all.residual);
      });
  team.each_in_step(
      foreign,
      [&](u32 n) {
        return WithResidual<Pack>{
            norm.residual(norm.spot(position(n))),
            mailbox.receive(mailbox.cell(n).peer, rows + mailbox.cell(n).row)};
      },
      [&](u32 n, const WithResidual<Pack>& sum) {
        norm.accumulate(norm.spot(position(n)), sum.value, sum.residual);
      });
  // The own slice is numbered from a whole number of rounds on, to keep each pack with its thread.
  const u32 gap = ceil_div(foreign, team.threads()) * team.threads();
  norm.template normalize<2>(gap + rows, [&](u32 n) {
    if (n >= gap) return own + n - gap;
    return n < foreign ? position(n) : norm.positions();
  });
}

}  // namespace jitccl
