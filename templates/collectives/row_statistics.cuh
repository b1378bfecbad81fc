#pragma once

#include "sync/team.cuh"

namespace jitccl {

/// Reduces a value over the packs of a row, whichever blocks hold them, in an order that depends on
/// the row's length alone: a butterfly in each group of 32 packs, then one over the groups. Giving
/// a row to one block instead would leave a few tokens to a few multiprocessors.
///
/// Groups publish their results in slots of the rank's own memory. A slot has many readers, so none
/// can clear it; it carries the number of the call instead.
class RowStatistics {
 public:
  static constexpr u32 kGroup = 32;

  template <int World>
  JITCCL_DEVICE RowStatistics(Team<World>& team, const NormArgs& args, u32 row_groups)
      : watch_(team.watch()),
        args_(args),
        row_groups_(row_groups),
        call_(team.count_statistics_call()) {}

  /// Restamps one slot that this call has no use for. In time all are, so no old number can come
  /// round to match again.
  JITCCL_DEVICE void refresh(u32 slots_used) const {
    const u32 slot = call_ % (2 * args_.statistic_slots);
    const bool is_used = slot % args_.statistic_slots < slots_used &&
                         (slot < args_.statistic_slots || args_.token_scales != nullptr);
    if (block_index() == 0 && thread_index() == 0 && !is_used) {
      store_relaxed(args_.statistics + slot, u64{call_} << 32);
    }
  }

  // Every lane of a wave calls these two. `Kind` is 0 or 1, for two statistics of one row.

  template <class Op, int Kind>
  JITCCL_DEVICE void publish(u32 group, bool exists, float value) const {
    value = butterfly<Op>(value);
    if (exists && thread_index() % kGroup == 0) {
      store_relaxed(slots<Kind>() + group, u64{call_} << 32 | bit_cast<u32>(value));
    }
  }

  /// `early` is what `peek` returned, which spares a wait if the slot was ready by then.
  template <class Op, int Kind>
  JITCCL_DEVICE float collect(u32 row, bool exists, u64 early) const {
    float total = 0;
#pragma unroll 1
    for (u32 group = thread_index() % kGroup; exists && group < row_groups_; group += kGroup) {
      watch_.wait(Patience::later, Failure::kSomePeer, [&] {
        if (early >> 32 != call_) early = load_relaxed(slots<Kind>() + row * row_groups_ + group);
        return early >> 32 == call_;
      });
      total = Op::combine(total, bit_cast<float>(static_cast<u32>(early)));
      early = unseen();
    }
    return butterfly<Op>(total);
  }

  [[nodiscard]] JITCCL_DEVICE u64 peek(u32 row, bool exists) const {
    const u32 group = thread_index() % kGroup;
    return exists && group < row_groups_ ? load_relaxed(slots<0>() + row * row_groups_ + group)
                                         : unseen();
  }
  [[nodiscard]] JITCCL_DEVICE u64 unseen() const { return u64{~call_} << 32; }

 private:
  template <class Op>
  static JITCCL_DEVICE float butterfly(float value) {
#pragma unroll
    for (int distance = kGroup / 2; distance > 0; distance /= 2) {
      value = Op::combine(value, shuffle_xor(value, distance));
    }
    return value;
  }

  template <int Kind>
  [[nodiscard]] JITCCL_DEVICE u64* slots() const {
    return args_.statistics + Kind * args_.statistic_slots;
  }

  Watch& watch_;
  const NormArgs& args_;
  u32 row_groups_;
  u32 call_;
};

}  // namespace jitccl
