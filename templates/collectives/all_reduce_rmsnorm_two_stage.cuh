#pragma once

#include "collectives/norm.cuh"

namespace jitccl {

/// Normalises rows that this block has to itself, of which `sum(index)` is a pack. It takes a few
/// at a time, so that they are still in the cache when their factors are known.
template <class T, int World, class GetSum>
JITCCL_DEVICE void normalize_rows(Team<World>& team, const NormArgs& args, u32 first, u32 end,
                                  GetSum sum) {
  constexpr u32 kGroups = 128;  // The longest row has so many.
  constexpr int kBatch = 3;
  JITCCL_SHARED float statistics[2][kGroups];
  JITCCL_SHARED typename Norm<T>::Factors factors[kGroups];
  const Norm<T> norm(args);
  const u32 most = args.row_reciprocal / ((1U << 31) / kGroups);

#pragma unroll 1
  for (u32 row = first; row < end; row += most) {
    const u32 rows = end - row < most ? end - row : most;
    const auto spot = [&](u32 n) { return norm.spot(row * norm.width() + n); };
    team.template each_in_block<kBatch>(
        rows * norm.width(),
        [&](u32 n) { return WithResidual<Pack>{norm.residual(spot(n)), sum(spot(n).index)}; },
        [&](u32 n, const WithResidual<Pack>& got) {
          norm.accumulate(spot(n), got.value, got.residual, [&](Statistic statistic, float value) {
            statistics[static_cast<int>(statistic)][n / kNormGroup] = value;
          });
        });
    block_sync();
    team.each_in_block(
        ceil_div(rows * kNormGroup, kWaveSize) * kWaveSize, [](u32 n) { return n / kNormGroup; },
        [&](u32 n, u32 r) {
          const bool leads = r < rows && n % kNormGroup == 0;
          const auto found =
              norm.factors(row + r, r < rows, leads, [&](Statistic statistic, u32 group) {
                return statistics[static_cast<int>(statistic)][r * args.row_groups + group];
              });
          if (leads) factors[r] = found;
        });
    block_sync();
    team.template each_in_block<kBatch>(
        rows * norm.width(), [&](u32 n) { return norm.reload(spot(n)); },
        [&](u32 n, const Norm<T>::Operands& operands) {
          norm.emit(spot(n), operands, factors[spot(n).row - row]);
        });
  }
}

/// A block has the same rows on every rank. Each rank sums a share of them into its own staging
/// memory. Then every rank reads all sums from there, so they never go to an output and back.
template <class T, int World>
JITCCL_DEVICE void all_reduce_rmsnorm_two_stage(const NormArgs& args) {
  constexpr u32 kTurn = World * kNormStripe;
  Team<World> team(args.sum.team);
  const Window& sources = args.sum.sources;
  const Window& sums = args.sum.sinks;
  const auto start_of = [&](u32 block) {
    return block * args.block_rows < args.tokens ? block * args.block_rows : args.tokens;
  };
  const u32 first_row = start_of(team.block());
  const u32 end_row = start_of(team.block() + 1);
  const u32 first = first_row * args.row_packs;
  const u32 count = (end_row - first_row) * args.row_packs;
  const u32 first_sum = first / kTurn * kNormStripe;
  const auto owned = [&](u32 n) {
    return (first_sum + n) / kNormStripe * kTurn + team.rank() * kNormStripe + n % kNormStripe;
  };

  team.template each_in_block<4>(
      is_staged(sources) && team.watch().healthy() ? count : 0,
      [&](u32 n) { return Norm<T>(args).input(first + n); },
      [&](u32 n, Pack pack) { store(team.at(sources, team.rank(), first + n), pack); });
  // Peers may still be producing their inputs.
  if (!team.meet(Phase::entry, handover_of(sources))) return;
  team.template each_in_block<kRowsInFlight<World>>(
      count == 0 ? 0 : ceil_div(first + count, kTurn) * kNormStripe - first_sum,
      [&](u32 n) {
        const u32 index = owned(n) - first < count ? owned(n) : first;
        return from_each_rank<World>(
            [&](int rank) { return load_once(team.at(sources, rank, index)); });
      },
      [&](u32 n, const Packs<World>& all) {
        if (owned(n) - first >= count) return;
        store(team.at(sums, team.rank(), first_sum + n), reduce_in_rank_order<T, Sum>(all));
      });
  // Every share must be summed. After this no peer reads an input, so outputs may overwrite it.
  if (!team.meet(Phase::exit, Handover::writes)) return;
  normalize_rows<T>(team, args, first_row, end_row, [&](u32 index) {
    if (index >= args.sum.bytes / kPackBytes) return Pack{};
    return load(team.at(sums, static_cast<int>(index / kNormStripe % World),
                        index / kTurn * kNormStripe + index % kNormStripe));
  });
}

}  // namespace jitccl
