#pragma once

#include <initializer_list>

#include "runtime/kernel_table.hpp"
#include "runtime/memory/workspace.hpp"
#include "runtime/ops/plan.hpp"

namespace jitccl {

/// Stands for a call in the flags that ranks trade, so that they notice if their calls differ.
inline u64 fingerprint(std::initializer_list<u64> facts) {
  u64 mixed = 0;
  for (const u64 fact : facts) mixed = (mixed ^ mixed >> 32 ^ fact) * 0x9E37'79B9'7F4A'7C15;
  return mixed != 0 ? mixed : 1;
}

/// Launches a communicator's kernels in order, and hears of their failures.
class Sequencer {
 public:
  Sequencer(bootstrap::Group& group, Device& device, const Workspace& workspace,
            Memory host_failure, const Topology& topology, TimelineMemory* timeline);

  Sequencer(const Sequencer&) = delete;
  Sequencer& operator=(const Sequencer&) = delete;
  ~Sequencer();

  /// Makes what comes next on `stream` run after this communicator's earlier launches. Any loaded
  /// kernel will do.
  void follow(const Kernel& kernel, Stream stream);
  /// Says that `stream` has been made to wait for the one that was last followed or launched on.
  void continue_on(Stream stream) { (capturing_ ? captured_stream_ : eager_stream_) = stream; }

  /// Marks an instant on the timeline, with a traced kernel's gate.
  void stamp(const Kernel& kernel, Activity activity, Stream stream);

  /// Completes a team's arguments for one launch. `call` is a fingerprint of the call's own.
  void enlist(TeamArgs& team, Channel& channel, const Kernel& kernel, const Plan& plan, u64 call,
              Stream stream);

  /// The same for a kernel that meets no peer. Only one that is `ordered` follows other streams.
  void enlist_alone(TeamArgs& team, const Kernel& kernel, Stream stream, bool ordered);

  /// Launches a kernel whose teams have been enlisted.
  template <class Args>
  void launch(const Kernel& kernel, int blocks, int threads, const Args& args, Stream stream,
              std::span<const Extent> buffers) {
    launch(
        {kernel.entry.get(), blocks, threads, std::as_bytes(std::span(&args, 1)), stream, buffers},
        true);
  }
  /// A kernel is `counted` unless it was enlisted alone and not ordered.
  void launch(const Launch& what, bool counted) {
    device_.launch(what);
    if (counted && !capturing_) counted_blocks_ += what.blocks;
  }

  /// Throws if a kernel or a step on the host has failed.
  void check();
  void release() { host_failure_.reset(); }

 private:
  bootstrap::Group& group_;
  Device& device_;
  Memory host_failure_;
  const Topology& topology_;
  TeamArgs team_;  ///< Of all ranks, with what every launch has in common.
  bool capturing_ = false;
  u64 counted_blocks_ = 0;
  Stream eager_stream_ = nullptr;
  Stream captured_stream_ = nullptr;
  std::uint64_t capture_id_ = 0;
};

}  // namespace jitccl
