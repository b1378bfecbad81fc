#pragma once

#include "collectives/block_norm.cuh"

namespace jitccl {

/// Each rank sums a share of the message into its own staging memory. Then every rank reads all
/// sums from there and normalises them, so they never go to an output and back.
template <class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_two_stage(const NormArgs& args) {
  constexpr u32 kTurn = World * kNormStripe;
  Team<World> team(args.sum.team, args.poison, sizeof args - sizeof args.poison);
  const BlockNorm<T, World> norm(team, args);
  const Window& sources = args.sum.sources;
  const Window& sums = args.sum.sinks;
  const u32 first_sum = norm.first() / kTurn * kNormStripe;
  const u32 end_sum = ceil_div(norm.first() + norm.count(), kTurn) * kNormStripe;
  const auto owned = [&](u32 n) {
    return (first_sum + n) / kNormStripe * kTurn + team.rank() * kNormStripe + n % kNormStripe;
  };
  const auto is_mine = [&](u32 n) { return owned(n) - norm.first() < norm.count(); };

  norm.stage_input();
  // Peers may still be producing their inputs.
  if (!team.barrier(Phase::entry, ordering_of(sources))) return;
  team.template each_in_block<kRowsInFlight<World>>(
      norm.count() == 0 ? 0 : end_sum - first_sum,
      [&](u32 n) {
        const u32 index = is_mine(n) ? owned(n) : norm.first();
        return from_each_rank<World>(
            [&](int rank) { return load_once(team.at(sources, rank, index)); });
      },
      [&](u32 n, const Packs<World>& all) {
        if (!is_mine(n)) return;
        store(team.at(sums, team.rank(), first_sum + n), reduce_in_rank_order<T, Sum>(all));
      });
  // Every share must be summed. After this no peer reads an input, so outputs may overwrite it.
  if (!team.barrier(Phase::exit, Ordering::release)) return;
  norm.template normalize<2>(
      [&](u32 i) {
        return load(team.at(sums, static_cast<int>(i / kNormStripe % World),
                            i / kTurn * kNormStripe + i % kNormStripe));
      },
      [](Pack sum) { return sum; });
}

}  // namespace jitccl
