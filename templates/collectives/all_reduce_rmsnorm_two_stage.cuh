#pragma once

#include "collectives/norm.cuh"

namespace jitccl {

/// Each rank sums a share of the message into its own staging memory. Then every rank reads all
/// sums from there and normalises them, so the sum never goes to an output and back.
template <class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_two_stage(const NormArgs& args) {
  Team<World> team(args.sum.team);
  Norm<T, World> norm(team, args);
  const Window& sources = args.sum.sources;
  const Window& sums = args.sum.sinks;
  const u32 packs = args.sum.bytes / kPackBytes;
  // Ranks take turns at stripes of a wave a block, which keeps a position with its block.
  const u32 stripe = team.blocks() * kWaveSize;
  const auto owned = [&](u32 i) {
    return norm.spot((i / stripe * World + team.rank()) * stripe + i % stripe).index;
  };
  const auto sum_at = [&](u32 position) {
    const u32 turn = position / stripe;
    return team.at(sums, static_cast<int>(turn % World), position - (turn - turn / World) * stripe);
  };

  team.template each<4>(
      is_staged(sources) ? norm.positions() : 0, [&](u32 i) { return norm.input(norm.spot(i)); },
      [&](u32 i, Pack pack) {
        const u32 index = norm.spot(i).index;
        if (index < packs) store(team.at(sources, team.rank(), index), pack);
      });
  // Peers may still be producing their inputs.
  if (!team.meet(Phase::entry, handover_of(sources))) return;
  team.template each<(kRowsInFlight<World> + 1) / 2>(
      ceil_div(norm.positions(), World * stripe) * stripe,
      [&](u32 i) {
        const u32 index = owned(i);
        if (index >= packs) return Packs<World>{};
        return from_each_rank<World>(
            [&](int rank) { return load_once(team.at(sources, rank, index)); });
      },
      [&](u32 i, const Packs<World>& all) {
        if (owned(i) >= packs) return;
        store(team.at(sums, team.rank(), i), reduce_in_rank_order<T, Sum>(all));
      });
  // Every share must be summed. After this no peer reads an input, so outputs may overwrite it.
  if (!team.meet(Phase::exit, Handover::writes)) return;

  // Normalising follows a lap behind: its rows are then complete, and still in the cache.
  const u32 lap = 2 * ceil_div(norm.width(), team.threads()) * team.threads();
  const auto length = [&](u32 start) {
    const u32 rest = start < norm.positions() ? norm.positions() - start : 0;
    return rest < lap ? rest : lap;
  };
#pragma unroll 1
  for (u32 start = 0; start < norm.positions() + lap; start += lap) {
    team.template each_in_step<2>(
        length(start),
        [&](u32 n) {
          const auto at = norm.spot(start + n);
          return WithResidual<Pack>{norm.residual(at),
                                    at.index < packs ? load(sum_at(start + n)) : Pack{}};
        },
        [&](u32 n, const WithResidual<Pack>& sum) {
          norm.accumulate(norm.spot(start + n), sum.value, sum.residual);
        });
    norm.template normalize<1>(length(start - lap), [&](u32 n) { return start - lap + n; });
  }
}

}  // namespace jitccl
