#pragma once

#include "abi.cuh"

namespace jitccl {

/// The flag of `Team::early_barrier` and of the barrier that ends its call: the sender's
/// fingerprint, with a step in its lowest bits. A block has one such word from each peer. Only that
/// peer writes it and nobody clears it, so the stores to it arrive in order with no fence.
///
/// Steps count a block's entries and exits, modulo 4. A sender knows its step only after a trip to
/// memory, so it enters with kEarly. A receiver that has seen the last exit takes any other step
/// for the entry. One that still waits for an exit cannot tell which call a kEarly is of, so a
/// sender that is kept waiting follows it with the real step.
struct Stamp {
  static constexpr u32 kEarly = 4;

  static JITCCL_DEVICE u64 of(u64 fingerprint, u32 step) { return (fingerprint & ~u64{7}) | step; }
  static JITCCL_DEVICE u32 step_of(u64 stamp) { return static_cast<u32>(stamp) & 7; }
  static JITCCL_DEVICE bool matches(u64 stamp, u64 fingerprint) {
    return (stamp ^ fingerprint) < 8;
  }

  // These take the step of the last exit.
  static JITCCL_DEVICE u32 entry_after(u32 last) { return last + 1; }
  static JITCCL_DEVICE u32 exit_after(u32 last) { return last ^ 2; }
  static JITCCL_DEVICE bool has_entered(u64 stamp, u32 last) { return step_of(stamp) != last; }
  /// The sender may have entered its next call too.
  static JITCCL_DEVICE bool has_exited(u64 stamp, u32 last) {
    return step_of(stamp) / 2 == exit_after(last) / 2;
  }
};

}  // namespace jitccl
