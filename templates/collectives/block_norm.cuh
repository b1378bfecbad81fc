#pragma once

#include "collectives/norm.cuh"

namespace jitccl {

/// A norm in which each block has whole rows, the same ones on every rank.
template <class T, int World>
class BlockNorm {
 public:
  JITCCL_DEVICE BlockNorm(Team<World>& team, const NormArgs& args)
      : team_(team), args_(args), norm_(args) {}

  // This block's packs.
  [[nodiscard]] JITCCL_DEVICE u32 first() const { return first_row(0) * args_.row_packs; }
  [[nodiscard]] JITCCL_DEVICE u32 count() const { return first_row(1) * args_.row_packs - first(); }

  /// Copies them to the rank's staging memory, if peers cannot reach the input.
  JITCCL_DEVICE void stage_input() const {
    const Window& sources = args_.sum.sources;
    team_.template each_in_block<4>(
        is_staged(sources) && team_.waiter().healthy() ? count() : 0,
        [&](u32 n) { return norm_.input(first() + n); },
        [&](u32 n, Pack pack) { store(team_.at(sources, team_.rank(), first() + n), pack); });
  }

  /// Writes the block's outputs. A pack of the sum is `finish(get(index))`.
  template <int Batch, class Get, class Finish>
  JITCCL_DEVICE void normalize(Get get, Finish finish) const {
    JITCCL_SHARED Shared shared;
    const u32 fit = args_.row_reciprocal / ((1U << 31) / kUsualGroups);
    const u32 most = fit != 0 ? fit : 1;
#pragma unroll 1
    for (u32 row = first_row(0); row < first_row(1); row += most) {
      const u32 rows = first_row(1) - row < most ? first_row(1) - row : most;
      accumulate<Batch>(shared, row, rows, get, finish);
      block_sync();
      find_factors(shared, row, rows);
      block_sync();
      emit(shared, row, rows);
    }
  }

 private:
  static constexpr u32 kMostGroups = 128;  ///< The longest row has this many.
  static constexpr u32 kUsualGroups = 64;  ///< Shorter rows are taken several at a time.
  /// As many as leave a block half of the smallest shared memory.
  static constexpr u32 kKept = 1920;

  struct Shared {
    Pack kept[kKept];
    float statistics[2][kMostGroups];
    Norm<T>::Factors factors[kUsualGroups];
  };

  [[nodiscard]] JITCCL_DEVICE u32 first_row(u32 blocks_on) const {
    const u32 row = (team_.block() + blocks_on) * args_.block_rows;
    return row < args_.tokens ? row : args_.tokens;
  }
  [[nodiscard]] JITCCL_DEVICE Norm<T>::Spot spot(u32 row, u32 n) const {
    return norm_.spot(row * norm_.width() + n);
  }

  template <int Batch, class Get, class Finish>
  JITCCL_DEVICE void accumulate(Shared& shared, u32 row, u32 rows, Get get, Finish finish) const {
    using Loaded = WithResidual<decltype(get(0))>;
    team_.template each_in_block<Batch>(
        rows * norm_.width(),
        [&](u32 n) {
          const auto at = spot(row, n);
          // Padding loads a pack that exists, and drops it.
          return Loaded{norm_.residual(at), get(at.column < args_.row_packs ? at.index : first())};
        },
        [&](u32 n, const Loaded& loaded) {
          const auto at = spot(row, n);
          const Pack values = norm_.accumulate(
              at, at.column < args_.row_packs ? finish(loaded.value) : Pack{}, loaded.residual,
              [&](Statistic statistic, float value) {
                shared.statistics[static_cast<int>(statistic)][n / kNormGroup] = value;
              });
          if (n < kKept) shared.kept[n] = values;
        });
  }

  JITCCL_DEVICE void find_factors(Shared& shared, u32 row, u32 rows) const {
    const Timed timed(team_.args(), Activity::compute);
    team_.each_in_block(
        ceil_div(rows * kNormGroup, kWaveSize) * kWaveSize, [](u32 n) { return n / kNormGroup; },
        [&](u32 n, u32 r) {
          const bool leads = r < rows && n % kNormGroup == 0;
          const auto found =
              norm_.factors(row + r, r < rows, leads, [&](Statistic statistic, u32 group) {
                return shared.statistics[static_cast<int>(statistic)][r * args_.row_groups + group];
              });
          if (leads) shared.factors[r] = found;
        });
  }

  JITCCL_DEVICE void emit(const Shared& shared, u32 row, u32 rows) const {
    const Timed timed(team_.args(), Activity::compute);
    using Operands = Norm<T>::Operands;
    team_.each_in_block(
        rows * norm_.width(),
        [&](u32 n) {
          const auto at = spot(row, n);
          return Operands{n < kKept ? shared.kept[n] : norm_.reload(at), norm_.weight(at)};
        },
        [&](u32 n, const Operands& operands) {
          norm_.emit(spot(row, n), operands, shared.factors[spot(row, n).row - row]);
        });
  }

  Team<World>& team_;
  const NormArgs& args_;
  Norm<T> norm_;
};

}  // namespace jitccl
