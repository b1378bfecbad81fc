#pragma once

#include "collectives/spread_norm.cuh"

namespace jitccl {

/// all_reduce_push_two_stage, with the norm applied on every rank by the thread that has the sum.
template <class Input, class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_push_two_stage(const NormArgs& args) {
  Team<World> team(args.sum.team, args.poison);
  MailboxOf<T, World> mailbox(team, args.sum.sources);
  SpreadNorm<T, World, Input> norm(team, args);
  const u32 rows = ceil_div(norm.positions(), World * kWaveSize) * kWaveSize;
  const u32 own = team.rank() * rows;
  // The own slice is numbered first, and then the mailbox's cells.
  const auto cell = [&](u32 n) { return mailbox.cell(n - rows); };
  const auto position = [&](u32 n) {
    return n < rows ? own + n : cell(n).peer * rows + cell(n).row;
  };

  team.each(
      World * rows, [&](u32 n) { return n < rows ? Pack{} : norm.input(norm.spot(position(n))); },
      [&](u32 n, Pack pack) {
        if (n >= rows) mailbox.send(cell(n).peer, cell(n).row, pack);
      });
  team.handshake();
  team.each_in_step(
      rows,
      [&](u32 i) {
        const auto at = norm.spot(own + i);
        return WithResidual<Packs<World>>{norm.residual(at),
                                          mailbox.receive_from_peers(i, norm.input(at))};
      },
      [&](u32 i, const WithResidual<Packs<World>>& all) {
        const Pack sum = reduce_in_rank_order<T, Sum>(all.value);
        if (team.waiter().healthy()) mailbox.send_to_peers(rows + i, sum);
        norm.accumulate(norm.spot(own + i), sum, all.residual);
      });
  team.each_in_step(
      World * rows,
      [&](u32 n) {
        if (n < rows) return WithResidual<Pack>{};
        return WithResidual<Pack>{norm.residual(norm.spot(position(n))),
                                  mailbox.receive(cell(n).peer, rows + cell(n).row)};
      },
      [&](u32 n, const WithResidual<Pack>& sum) {
        if (n >= rows) norm.accumulate(norm.spot(position(n)), sum.value, sum.residual);
      });
  norm.normalize(World * rows, position);
}

}  // namespace jitccl
