#pragma once

#include "collectives/norm.cuh"

namespace jitccl {

/// Each rank sums a share of the rows into its own staging memory. Then every rank reads all sums
/// from there and normalises them, so the sum never goes to an output and back.
template <class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_two_stage(const NormArgs& args) {
  constexpr int kBatch = 4;
  Team<World> team(args.sum.team);
  Norm<T, World> norm(team, args);
  const Window& sources = args.sum.sources;
  const Window& sums = args.sum.sinks;
  const u32 share = ceil_div(args.tokens, World) * norm.width();
  const u32 packs = args.sum.bytes / kPackBytes;
  // A share is taken a few rows at a time, so that they are still in the cache when normalised.
  const u32 lap = ceil_div(norm.width(), team.threads()) * team.threads() * ceil_div(kBatch, World);
  const u32 chunk = lap / norm.width() * norm.width();
  // Within a chunk, n = owner * lap + i is pack i of an owner's: the same thread for every owner.
  const auto position = [&](u32 start, u32 n) {
    const u32 i = n % lap;
    return i < chunk && start + i < share ? n / lap * share + start + i : norm.positions();
  };

  for (u32 start = 0; is_staged(sources) && start < share; start += chunk) {
    team.template each<kBatch>(
        World * lap, [&](u32 n) { return norm.input(norm.spot(position(start, n))); },
        [&](u32 n, Pack pack) {
          const u32 index = norm.spot(position(start, n)).index;
          if (index < packs) store(team.at(sources, team.rank(), index), pack);
        });
  }
  // Peers may still be producing their inputs.
  if (!team.meet(Phase::entry, handover_of(sources))) return;
  for (u32 start = 0; start < share; start += chunk) {
    const auto index = [&](u32 i) {
      return norm.spot(position(start, team.rank() * lap + i)).index;
    };
    team.template each<kRowsInFlight<World> / 2 + kRowsInFlight<World> % 2>(
        lap,
        [&](u32 i) {
          const u32 at = index(i);
          if (at >= packs) return Packs<World>{};
          return from_each_rank<World>(
              [&](int rank) { return load_once(team.at(sources, rank, at)); });
        },
        [&](u32 i, const Packs<World>& all) {
          if (index(i) < packs)
            store(team.at(sums, team.rank(), start + i), reduce_in_rank_order<T, Sum>(all));
        });
  }
  // Every share must be summed. After this no peer reads an input, so outputs may overwrite it.
  if (!team.meet(Phase::exit, Handover::writes)) return;
  for (u32 start = 0; start < share; start += chunk) {
    team.template each_in_step<kBatch>(
        World * lap,
        [&](u32 n) {
          const auto at = norm.spot(position(start, n));
          const Pack* const sum = team.at(sums, static_cast<int>(n / lap), start + n % lap);
          return WithResidual<Pack>{norm.residual(at), at.index < packs ? load(sum) : Pack{}};
        },
        [&](u32 n, const WithResidual<Pack>& sum) {
          norm.accumulate(norm.spot(position(start, n)), sum.value, sum.residual);
        });
    norm.template normalize<2>(World * lap, [&](u32 n) { return position(start, n); });
  }
}

}  // namespace jitccl
