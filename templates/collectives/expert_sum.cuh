#pragma once

#include "collectives/elements.cuh"
#include "collectives/span.cuh"
#include "moe_abi.cuh"
#include "sync/team.cuh"

namespace jitccl {

/// Row `row` of a matrix of the caller's.
template <class Unit>
JITCCL_DEVICE Span<Unit> row_of(const void* matrix, u64 row, u32 row_bytes) {
  return {static_cast<const u8*>(matrix) + row * row_bytes, row_bytes};
}

/// Pack `column` of sum `n`. Starting from zero, each term is multiplied and added in fp32 with one
/// rounding, in the order of the token's experts. The sum is then rounded to T.
template <class T, int InFlight, int World>
JITCCL_DEVICE Pack weighted_sum(Team<World>& team, const ExpertSumArgs& args, u32 n, u32 column) {
  struct Term {
    Pack values;
    float weight;
  };
  Elements<T> sum = {};
  bool has_bad_row = false;
#pragma unroll 1
  for (u32 first = 0; first < args.top_k; first += InFlight) {
    take_batch<InFlight>(
        first, 1, args.top_k,
        [&](u32 k) {
          const u32 term = n * args.top_k + k;
          const int row = args.rows != nullptr ? load(args.rows + term) : static_cast<int>(term);
          if (static_cast<u32>(row) >= args.row_count) {
            has_bad_row |= row != -1;
            return Term{{}, -0.0F};  // Adding its product changes nothing.
          }
          using Unit = UnitOf<sizeof(T)>::Type;
          return Term{row_of<Unit>(args.results, row, args.row_bytes).get(column),
                      args.weights != nullptr ? load(args.weights + term) : 1};
        },
        [&](u32 /*k*/, const Term& term) {
          const auto values = Elements<T>::of(term.values);
#pragma unroll
          for (int e = 0; e < Elements<T>::kCount; ++e) {
            sum.at[e] = multiply_add(term.weight, values.at[e], sum.at[e]);
          }
        });
  }
  const Pack rounded = sum.rounded();  // This frees registers for what follows.
  if (has_bad_row) team.waiter().fail(Failure::expert_row, team.rank());
  return rounded;
}

/// Takes the place of PlainInput in the fused norm.
struct ExpertInput {
  template <int Loads>
  static constexpr int kPacks = 1;

  template <class T, int World, class Spot>
  static JITCCL_DEVICE Pack at(Team<World>& team, const NormArgs& norm, Spot spot) {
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
