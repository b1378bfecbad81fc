#pragma once

#include "collectives/norm.cuh"

namespace jitccl {

JITCCL_DEVICE Stretch rows_of_share(const NormArgs& args, u32 share) {
  return Stretch::of(args.tokens, args.block_rows, share);
}
JITCCL_DEVICE Stretch packs_of_share(const NormArgs& args, u32 share) {
  const Stretch rows = rows_of_share(args, share);
  return {rows.first * args.row_packs, rows.count * args.row_packs};
}

/// A norm of whole rows by one block.
template <class T, int World, bool IsUsual>
class BlockNorm {
 public:
  JITCCL_DEVICE BlockNorm(Team<World>& team, const NormArgs& args, u32 share)
      : team_(team), args_(args), norm_(args), rows_(rows_of_share(args, share)) {}

  /// Writes the rows' outputs. The sum for pack n of them is `finish(n, get(n))`. It takes as many
  /// rows at a time as give each thread `Batch` packs, which stay in registers. Of a longer row
  /// only the end does.
  template <int Batch, class Get, class Finish>
  JITCCL_DEVICE void normalize(Get get, Finish finish) const {
    JITCCL_SHARED Shared shared;
    const u32 tile = Batch * thread_count();
    const u32 most = args_.tile_rows[Batch - 1];
    const u32 end = rows_.first + rows_.count;
#pragma unroll 1
    for (Stretch rows{rows_.first, 0}; rows.first < end; rows.first += rows.count) {
      rows.count = end - rows.first < most ? end - rows.first : most;
      Operands operands[Batch] = {};
      u32 start = 0;
#pragma unroll 1
      for (;; start += tile) {
        accumulate(shared, rows, start, operands, get, finish);
        if (start + tile >= rows.count * norm_.width()) break;
      }
      each_spot<Batch>(rows, start, [&](u32 k, Spot at) { operands[k].weight = norm_.weight(at); });
      block_sync();
      find_factors(shared, rows);
      block_sync();
      const Timed timed(team_.args(), Activity::compute);
#pragma unroll 1
      while (true) {
        each_spot<Batch>(rows, start, [&](u32 k, Spot at) {
          norm_.emit(at, operands[k], shared.factors[at.row - rows.first]);
        });
        if (start == 0) break;
        start -= tile;
        each_spot<Batch>(rows, start, [&](u32 k, Spot at) {
          operands[k] = {norm_.reload(at), norm_.weight(at)};
        });
      }
    }
  }

 private:
  using Arithmetic = Norm<T, IsUsual>;
  using Spot = Arithmetic::Spot;
  using Operands = Arithmetic::Operands;
  static constexpr u32 kMostGroups = kMaxHidden * sizeof(T) / kPackBytes / kNormGroup;

  struct Shared {
    float statistics[2][kMostGroups];
    Arithmetic::Factors factors[4 * kMaxThreads / kNormGroup];
  };

  /// Calls `work(k, spot)` for this thread's positions in the tile at `start`. Waves stay together.
  template <int Batch, class Work>
  JITCCL_DEVICE void each_spot(Stretch rows, u32 start, Work work) const {
#pragma unroll
    for (u32 k = 0; k < Batch; ++k) {
      const u32 n = start + k * thread_count() + thread_index();
      if (n < rows.count * norm_.width()) work(k, norm_.spot(rows.first * norm_.width() + n));
    }
  }

  template <int Batch, class Get, class Finish>
  JITCCL_DEVICE void accumulate(Shared& shared, Stretch rows, u32 start, Operands (&kept)[Batch],
                                Get get, Finish finish) const {
    // Padding loads a pack that exists, and drops it.
    const auto pack_of = [&](Spot at) {
      return at.column < args_.row_packs ? at.index - rows_.first * args_.row_packs : 0;
    };
    WithResidual<decltype(get(0))> loaded[Batch] = {};
    each_spot<Batch>(rows, start,
                     [&](u32 k, Spot at) { loaded[k] = {norm_.residual(at), get(pack_of(at))}; });
#pragma unroll
    for (Operands& operands : kept) operands = {};  // This frees their registers meanwhile.
    each_spot<Batch>(rows, start, [&](u32 k, Spot at) {
      const Pack sum = at.column < args_.row_packs ? finish(pack_of(at), loaded[k].value) : Pack{};
      const u32 group = (at.row - rows.first) * args_.row_groups + at.column / kNormGroup;
      kept[k].values =
          norm_.accumulate(at, sum, loaded[k].residual, [&](Statistic statistic, float value) {
            shared.statistics[static_cast<int>(statistic)][group] = value;
          });
    });
  }

  JITCCL_DEVICE void find_factors(Shared& shared, Stretch rows) const {
    const Timed timed(team_.args(), Activity::compute);
    team_.each_in_block(
        ceil_div(rows.count * kNormGroup, kWaveSize) * kWaveSize,
        [](u32 n) { return n / kNormGroup; },
        [&](u32 n, u32 r) {
          const bool leads = r < rows.count && n % kNormGroup == 0;
          const auto found = norm_.factors(
              rows.first + r, r < rows.count, leads, [&](Statistic statistic, u32 group) {
                return shared.statistics[static_cast<int>(statistic)][r * args_.row_groups + group];
              });
          if (leads) shared.factors[r] = found;
        });
  }

  Team<World>& team_;
  const NormArgs& args_;
  Arithmetic norm_;
  Stretch rows_;
};

/// `BlockNorm::normalize` for share number `share` of the rows.
template <class T, int Batch, int World, class Get, class Finish>
JITCCL_DEVICE void normalize_share(Team<World>& team, const NormArgs& args, u32 share, Get get,
                                   Finish finish) {
  // With a batch of one, NVIDIA's assembler spills if there are two forms, and CDNA's if there is
  // one.
  if constexpr (Batch > 1 || kWaveSize == 64) {
    if (args.is_usual) {
      return BlockNorm<T, World, true>(team, args, share).template normalize<Batch>(get, finish);
    }
  }
  BlockNorm<T, World, false>(team, args, share).template normalize<1>(get, finish);
}

}  // namespace jitccl
