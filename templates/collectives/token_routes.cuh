#pragma once

#include "collectives/pieces.cuh"
#include "moe_abi.cuh"

namespace jitccl {

/// One of a token's experts, as it travels.
struct alignas(8) Route {
  u32 id;
  float weight;
};

/// The ids and weights of a dispatch. Entry `token * top_k + k` is a token's expert k.
template <int World>
class TokenRoutes {
 public:
  static constexpr u32 kEveryRank = (1U << World) - 1;

  JITCCL_DEVICE TokenRoutes(Team<World>& team, const DispatchArgs& args)
      : team_(team), args_(args) {}

  /// A bit for each rank that needs one of this rank's tokens.
  [[nodiscard]] JITCCL_DEVICE u32 receivers_of(u32 token) const {
    if (token >= args_.tokens) return 0;
    // The low word of a wide id is enough, since `sent` checks the whole.
    const u32 stride = args_.has_wide_ids ? 2 : 1;
    const u32* const ids = static_cast<const u32*>(args_.ids) + token * args_.top_k * stride;
    u32 ranks = 0;
#pragma unroll 1
    for (u32 first = 0; first < args_.top_k; first += kIdsInFlight) {
      take_batch<kIdsInFlight>(
          first, 1, args_.top_k, [&](u32 k) { return load(ids + k * stride); },
          [&](u32 /*k*/, u32 id) { ranks |= owner_bit(id); });
    }
    return ranks & kEveryRank;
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
    const u32* const own = args_.first_experts + team_.rank();
    const bool is_own = route.id >= own[0] && route.id < own[1];
    store(args_.received_ids + entry, is_own ? static_cast<int>(route.id) : -1);
    if (args_.received_weights != nullptr) {
      store(args_.received_weights + entry, is_own ? route.weight : 0.0F);
    }
    if (args_.rows != nullptr && !is_own) store(args_.rows + entry, -1);
  }

 private:
  static constexpr int kIdsInFlight = 4;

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
