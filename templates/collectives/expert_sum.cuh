#pragma once

#include "collectives/elements.cuh"
#include "collectives/span.cuh"
#include "moe_abi.cuh"
#include "sync/mailbox.cuh"

namespace jitccl {

/// Row `row` of a matrix of the caller's.
template <class Unit>
JITCCL_DEVICE Span<Unit> row_of(const void* matrix, u64 row, u32 row_bytes) {
  return {static_cast<const u8*>(matrix) + row * row_bytes, row_bytes};
}

inline constexpr u32 kEntriesInPack = kPackBytes / sizeof(int);

/// Calls `use(k, entry)` for entry k of a stretch of ids or rows, in order.
template <int PacksInFlight, class Use>
JITCCL_DEVICE void each_entry(SpanOf<int> all, Stretch entries, Use use) {
  const u32 end = ceil_div(entries.first + entries.count, kEntriesInPack);
#pragma unroll 1
  for (u32 first = entries.first / kEntriesInPack; first < end; first += PacksInFlight) {
    take_batch<PacksInFlight>(
        first, 1, end, [&](u32 i) { return all.get(i); },
        [&](u32 i, Pack pack) {
#pragma unroll
          for (u32 word = 0; word < kEntriesInPack; ++word) {
            const u32 k = i * kEntriesInPack + word - entries.first;
            if (k < entries.count) use(k, pack.word[word]);
          }
        });
  }
}

/// Bit k says that entry k of a slot is not -1. `entries` are laid out by source rank.
template <int World>
JITCCL_DEVICE u32 filled_entries(const TileArgs& args, const int* entries, u32 slot) {
  u32 bits = 0;
  each_entry<2>(SpanOf<int>(entries, World * args.capacity * args.top_k * sizeof(int)),
                {slot * args.top_k, args.top_k},
                [&](u32 k, u32 entry) { bits |= u32{entry != ~0U} << k; });
  return bits;
}

/// Clears the lowest bit that is set, and returns its number, which is the exponent of its value.
JITCCL_DEVICE u32 take_lowest(u32& bits) {
  const u32 lowest = bits & (0 - bits);
  bits ^= lowest;
  return (bit_cast<u32>(static_cast<float>(lowest)) >> 23) - 127;
}

/// Packs of sum `n`, spread over a tile from `column` on. Starting from zero, each of its `terms`
/// is multiplied and added in fp32 with one rounding, in the order of the token's experts. The sum
/// is then rounded to T.
template <class T, int InFlight, int Depth, int World>
JITCCL_DEVICE Packs<Depth> weighted_sums(Team<World>& team, const ExpertSumArgs& args, u32 n,
                                         u32 terms, u32 column) {
  struct Term {
    Packs<Depth> values;
    float weight;
  };
  bool has_bad_row = false;
  const auto next = [&](u32& left) {
    Term term{{}, -0.0F};  // Adding its product changes nothing.
    if (left == 0) return term;
    const u32 entry = n * args.top_k + take_lowest(left);
    const int row = args.rows != nullptr ? load(args.rows + entry) : static_cast<int>(entry);
    if (static_cast<u32>(row) >= args.row_count) {
      has_bad_row |= row != -1;
      return term;
    }
    const auto values = row_of<typename UnitOf<sizeof(T)>::Type>(args.results, row, args.row_bytes);
#pragma unroll
    for (u32 k = 0; k < Depth; ++k)
      term.values.of[k] = values.get(column + k * (kTilePacks / Depth));
    term.weight = args.weights != nullptr ? load(args.weights + entry) : 1;
    return term;
  };
  Elements<T> sums[Depth] = {};
#pragma unroll 1
  while (terms != 0) {
    Term batch[InFlight];
#pragma unroll
    for (Term& term : batch) term = next(terms);
#pragma unroll
    for (const Term& term : batch) {
#pragma unroll
      for (u32 k = 0; k < Depth; ++k) {
        const auto values = Elements<T>::of(term.values.of[k]);
#pragma unroll
        for (int e = 0; e < Elements<T>::kCount; ++e) {
          sums[k].at[e] = multiply_add(term.weight, values.at[e], sums[k].at[e]);
        }
      }
    }
  }
  Packs<Depth> rounded;  // This frees registers for what follows.
#pragma unroll
  for (u32 k = 0; k < Depth; ++k) rounded.of[k] = sums[k].rounded();
  if (has_bad_row) team.waiter().fail(Failure::expert_row, team.rank());
  return rounded;
}

/// One pack, of a sum that is likely to have all its terms.
template <class T, int InFlight, int World>
JITCCL_DEVICE Pack weighted_sum(Team<World>& team, const ExpertSumArgs& args, u32 n, u32 column) {
  return weighted_sums<T, InFlight, 1>(team, args, n, ~0U >> (32 - args.top_k), column).of[0];
}

/// Takes the place of PlainInput in the fused norm.
struct ExpertInput {
  template <int Loads>
  static constexpr int kPacks = 1;

  template <class T, int World, class Rows, class Spot>
  static JITCCL_DEVICE Pack at(Team<World>& team, const NormArgs& norm, Rows /*input*/, Spot spot) {
    const auto& args = static_cast<const MoeNormArgs&>(norm);
    if (spot.row >= args.tokens || spot.column >= args.row_packs) return {};
    return weighted_sum<T, 2>(team, args.experts, args.first_token + spot.row, spot.column);
  }

  template <class T, int World>
  struct Sums {
    [[nodiscard]] JITCCL_DEVICE Pack get(u32 index) const {
      const u32 row = index / args.row_packs;
      if (row >= args.tokens) return {};
      return weighted_sum<T, 3>(team, args.experts, args.first_token + row,
                                index - row * args.row_packs);
    }

    Team<World>& team;
    const MoeNormArgs& args;
  };

  /// `sum` is the first member of the kernel's arguments.
  template <class T, int World>
  static JITCCL_DEVICE Sums<T, World> of(Team<World>& team, const CollectiveArgs& sum) {
    return {team, static_cast<const MoeNormArgs&>(reinterpret_cast<const NormArgs&>(sum))};
  }
};

}  // namespace jitccl
