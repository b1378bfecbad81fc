#pragma once

#include "sync/team.cuh"

namespace jitccl {

/// A dynamic tile scheduler shares a long range out among all blocks of all ranks. The ranks own
/// its tiles in turn, and a block draws a ticket for its rank's next one. Blocks with fixed shares
/// drift apart, which costs memory bandwidth and leaves the slowest to finish alone.
///
/// An index may fall to any block, so this is only for data that no other step of the kernel uses.
template <int World, int Batch>
class TileScheduler {
 public:
  JITCCL_DEVICE TileScheduler(Team<World>& team, u32 count) : team_(team), count_(count) {}

  /// Every rank comes to the same answer.
  [[nodiscard]] JITCCL_DEVICE bool is_worthwhile() const {
    return count_ >= kLeastTilesPerBlock * World * Batch * team_.threads();
  }

  /// As `Team::each`, if that `is_worthwhile`. The whole block must be healthy. A kernel calls it
  /// once.
  template <class Get, class Put>
  JITCCL_DEVICE void each(Get get, Put put) {
    JITCCL_SHARED u32 next[2];
    u64* const drawn = &team_.signals().tickets;
    u32 tile = team_.block();
#pragma unroll 1
    for (u32 turn = 0; start(tile) < count_; turn ^= 1) {
      const u64 ticket = thread_index() == 0 ? local_fetch_add(drawn, 1) : 0;
      take_batch<Batch>(start(tile) + thread_index(), thread_count(), count_, get, put);
      if (thread_index() == 0) {
        const auto number = static_cast<u32>(settled(ticket));
        next[turn] = team_.blocks() + number;
        // Every tile draws one ticket, so this was the last.
        if (start(number + 1) >= count_) store_relaxed(drawn, 0);
      }
      block_sync();
      tile = next[turn];
    }
  }

 private:
  static constexpr u32 kLeastTilesPerBlock = 16;

  [[nodiscard]] JITCCL_DEVICE u32 start(u32 tile) const {
    return (tile * World + team_.rank()) * Batch * thread_count();
  }

  Team<World>& team_;
  u32 count_;
};

}  // namespace jitccl
