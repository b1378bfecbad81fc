#pragma once

#include "collectives/expert_sum.cuh"
#include "collectives/pieces.cuh"

namespace jitccl {

/// The two ends of a combine: what this rank has for each slot, and the sums for its own tokens.
template <class T, int World>
class ExpertResults {
 public:
  JITCCL_DEVICE ExpertResults(Team<World>& team, const CombineArgs& args)
      : team_(team), args_(args) {}

  [[nodiscard]] JITCCL_DEVICE u32 row_packs() const {
    return ceil_div(args_.experts.row_bytes, kPackBytes);
  }

  /// A bit for each of the slot's experts that this rank has.
  [[nodiscard]] JITCCL_DEVICE u32 experts_of(u32 slot) const {
    return filled_entries<World>(args_, args_.routing, slot);
  }
  [[nodiscard]] JITCCL_DEVICE bool is_grouped() const { return args_.experts.rows != nullptr; }
  /// For results that are by source.
  [[nodiscard]] JITCCL_DEVICE SpanOf<T> row(u32 slot) const {
    return row_of<Unit>(args_.experts.results, slot, args_.experts.row_bytes);
  }

  struct Terms {
    Packs<World> packs;
    bool has_any;
  };
  /// `get(rank)` for the ranks that `has(rank)` names.
  template <class Has, class Get>
  static JITCCL_DEVICE Terms terms(Has has, Get get) {
    // A rank with no result stands in as -0, which changes no sum.
    constexpr u32 kNothing = kSame<T, f32> ? 0x80000000 : 0x80008000;
    bool has_any = false;
    const Packs<World> packs = from_each_rank<World>([&](int rank) {
      has_any |= has(rank);
      return has(rank) ? get(rank) : Pack{{kNothing, kNothing, kNothing, kNothing}};
    });
    return {packs, has_any};
  }

  /// Adds the terms in rank order.
  JITCCL_DEVICE void keep_sum(u32 token, u32 column, const Terms& terms) const {
    if (token < args_.tokens) {
      row_of<Unit>(args_.output, token, args_.experts.row_bytes)
          .put(column, terms.has_any ? reduce_in_rank_order<T, Sum>(terms.packs) : Pack{});
    } else if (terms.has_any) {
      team_.waiter().fail(Failure::lost_token, team_.rank());
    }
  }

 private:
  using Unit = UnitOf<sizeof(T)>::Type;

  Team<World>& team_;
  const CombineArgs& args_;
};

}  // namespace jitccl
