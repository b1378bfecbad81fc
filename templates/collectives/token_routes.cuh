#pragma once

#include "collectives/expert_sum.cuh"

namespace jitccl {

/// One of a token's experts, as it travels.
struct Route {
  static JITCCL_DEVICE Route of(Pack pack) { return {pack.word[0], bit_cast<float>(pack.word[1])}; }
  [[nodiscard]] JITCCL_DEVICE Pack packed() const { return {{id, bit_cast<u32>(weight)}}; }

  u32 id;
  float weight;
};

JITCCL_DEVICE Stretch experts_of(const DispatchArgs& args, int rank) {
  return {args.first_experts[rank], args.first_experts[rank + 1] - args.first_experts[rank]};
}

/// The ids and weights of a dispatch. Entry `token * top_k + k` is a token's expert k.
template <int World>
class TokenRoutes {
 public:
  static constexpr u32 kEveryRank = (1U << World) - 1;

  JITCCL_DEVICE TokenRoutes(Team<World>& team, const DispatchArgs& args)
      : team_(team), args_(args) {}

  /// A bit for each rank that needs one of this rank's tokens.
  [[nodiscard]] JITCCL_DEVICE u32 receivers_of(u32 token) const {
    return over_ids(token, [&](u32 id) { return owner_bit(id); }) & kEveryRank;
  }
  [[nodiscard]] JITCCL_DEVICE bool is_needed_by(int rank, u32 token) const {
    const Stretch experts = experts_of(args_, rank);
    return over_ids(token, [&](u32 id) { return u32{id - experts.first < experts.count}; }) != 0;
  }

  /// An entry of this rank's. Beyond its tokens the id is -1.
  [[nodiscard]] JITCCL_DEVICE Route sent(u32 entry) const {
    if (entry >= args_.tokens * args_.top_k) return {~0U, 0};
    const i64 id = args_.has_wide_ids ? load(static_cast<const i64*>(args_.ids) + entry)
                                      : load(static_cast<const int*>(args_.ids) + entry);
    const float weight = args_.received_weights != nullptr ? load(args_.weights + entry) : 0;
    if ((id < -1 || id >= args_.first_experts[World]) && team_.waiter().healthy()) {
      team_.waiter().fail(Failure::expert_id, team_.rank());
    }
    return {static_cast<u32>(id), weight};
  }

  /// Writes an entry of what this rank has received. Other ranks' experts become -1.
  JITCCL_DEVICE void keep(u32 entry, Route route) const {
    const Stretch own = experts_of(args_, team_.rank());
    const bool is_own = route.id - own.first < own.count;
    store(args_.received_ids + entry, is_own ? static_cast<int>(route.id) : -1);
    if (args_.received_weights != nullptr) {
      store(args_.received_weights + entry, is_own ? route.weight : 0.0F);
    }
    if (args_.rows != nullptr && !is_own) store(args_.rows + entry, -1);
  }

  /// Calls `work(row)` for each row of this rank's outputs that takes the payload of a slot.
  template <class Work>
  JITCCL_DEVICE void each_row(u32 slot, const Payload& payload, Work work) const {
    u32 grouped = payload.grouped != nullptr ? filled_entries<World>(args_, args_.rows, slot) : 0;
#pragma unroll 1
    for (bool by_source = payload.by_source != nullptr; by_source || grouped != 0;
         by_source = false) {
      const u32 row =
          by_source ? slot : load(args_.rows + slot * args_.top_k + take_lowest(grouped));
      // This skips whatever a failed launch of the routing has left.
      if (!by_source && row >= args_.grouped_rows) continue;
      work(row_of<u8>(by_source ? payload.by_source : payload.grouped, row, payload.row_bytes));
    }
  }

 private:
  template <class BitsOf>
  [[nodiscard]] JITCCL_DEVICE u32 over_ids(u32 token, BitsOf bits_of) const {
    if (token >= args_.tokens) return 0;
    // The low word of a wide id is enough, since `sent` checks the whole.
    const u32 high = args_.has_wide_ids ? 1 : 0;
    const u32 words = args_.top_k << high;
    u32 bits = 0;
    each_entry<2>(SpanOf<int>(args_.ids, args_.tokens * words * sizeof(int)),
                  {token * words, words},
                  [&](u32 k, u32 id) { bits |= (k & high) == 0 ? bits_of(id) : 0; });
    return bits;
  }

  /// It is bit World for -1.
  [[nodiscard]] JITCCL_DEVICE u32 owner_bit(u32 id) const {
    u32 bit = 1;
#pragma unroll
    for (int rank = 1; rank <= World; ++rank) {
      if (id >= args_.first_experts[rank]) bit = 1U << rank;
    }
    return bit;
  }

  Team<World>& team_;
  const DispatchArgs& args_;
};

}  // namespace jitccl
