#pragma once

#include "collectives/spread_norm.cuh"

namespace jitccl {

/// all_reduce_push, with the norm applied by the thread that has the sum.
template <class Input, class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_push(const NormArgs& args) {
  const auto routes = early_routes<World>(args.sum);
  Team<World> team(args.sum.team, args.poison);
  MailboxOf<T, World> mailbox(team, routes);
  SpreadNorm<T, World, Input, false> norm(team, args);

  team.each(
      norm.positions(), [&](u32 i) { return norm.input(norm.spot(i)); },
      [&](u32 i, Pack pack) { mailbox.send_to_peers(i, pack); });
  team.handshake();
  team.each_in_step(
      norm.positions(),
      [&](u32 i) {
        const auto at = norm.spot(i);
        return WithResidual<Packs<World>>{norm.residual(at),
                                          mailbox.receive_from_peers(i, norm.input(at))};
      },
      [&](u32 i, const WithResidual<Packs<World>>& all) {
        norm.accumulate(norm.spot(i), reduce_in_rank_order<T, Sum>(all.value), all.residual);
      });
  norm.normalize();
}

/// The same for a usual call whose grid has a thread for each position. Such a call is so short
/// that every instruction counts, so this has no loop and keeps its pack in registers.
template <class Input, class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_push_short(const NormArgs& args) {
  const auto routes = early_routes<World>(args.sum);
  Team<World> team(args.sum.team, args.poison);
  MailboxOf<T, World> mailbox(team, routes);
  SpreadNorm<T, World, Input, true> norm(team, args);

  const u32 i = team.first_index();
  const auto at = norm.spot(i);
  const Pack input = norm.input(at);
  if (norm.exists(at.row) && team.waiter().healthy()) mailbox.send_to_peers(i, input);
  team.handshake();
  if (!norm.exists(at.row)) return;
  const Pack residual = norm.residual(at);
  const Pack sum = reduce_in_rank_order<T, Sum>(mailbox.receive_from_peers(i, input));
  const Timed timed(team.args(), Activity::compute);
  norm.finish(at, {norm.accumulate(at, sum, residual), norm.weight(at)});
}

}  // namespace jitccl
