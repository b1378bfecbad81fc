#pragma once

#include "timeline_abi.cuh"

namespace jitccl {

#ifdef JITCCL_TRACE

/// Puts its own lifetime on the rank's timeline, if this thread `records`.
class Timed {
 public:
  JITCCL_DEVICE Timed(const TeamArgs& team, Activity activity, bool records = thread_index() == 0,
                      u32 call = 0)
      : timeline_(records ? team.timeline : nullptr),
        begin_(records ? clock_ticks() : 0),
        call_(call),
        activity_(activity) {}
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;

  JITCCL_DEVICE ~Timed() {
    if (timeline_ == nullptr) return;
    const u64 end = clock_ticks();
    const u64 index = local_fetch_add(&timeline_->count, 1);
    if (index >= kMaxIntervals) return;
    u64* const words = reinterpret_cast<u64*>(timeline_->intervals + index);
    store(words, begin_);
    store(words + 1, end);
    store(words + 2, u64{call_} << 32 | JITCCL_TRACE);
    store(words + 3, u64{static_cast<u8>(activity_)} << 48 | u64{thread_index() / kWaveSize} << 32 |
                         block_index());
  }

 private:
  TimelineMemory* timeline_;
  u64 begin_;
  u32 call_;
  Activity activity_;
};

#else

struct Timed {
  JITCCL_DEVICE Timed(const TeamArgs& /*team*/, Activity /*activity*/, bool /*records*/ = false,
                      u32 /*call*/ = 0) {}
};

#endif

}  // namespace jitccl
