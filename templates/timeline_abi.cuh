#pragma once

// What the host and traced kernels both read.

#include "abi.cuh"

namespace jitccl {

/// What one wave of a traced kernel did, in ticks of the device's clock.
struct Interval {
  u64 begin;
  u64 end;
  u32 kernel;  ///< Its JITCCL_TRACE.
  u32 call;    ///< For Activity::kernel.
  u32 block;
  u16 wave;
  Activity activity;
};

inline constexpr u32 kMaxIntervals = 1U << 20;

struct TimelineMemory {
  u64 count;  ///< It goes on counting those that find no room.
  Interval intervals[kMaxIntervals];
};

}  // namespace jitccl
