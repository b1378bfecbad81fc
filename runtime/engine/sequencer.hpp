#pragma once

#include <atomic>

#include "runtime/base/dtypes.hpp"
#include "runtime/base/fingerprint.hpp"
#include "runtime/dispatch/plan.hpp"
#include "runtime/engine/failure_text.hpp"
#include "runtime/engine/kernel_table.hpp"
#include "runtime/memory/workspace.hpp"

namespace jitccl {

/// Launches a communicator's kernels in order, and hears of their failures.
class Sequencer {
 public:
  /// What `host_memory` holds.
  struct HostMemory {
    HostStatus status;
    std::array<std::array<u8, sizeof(u32)>, 256> runs;  ///< A word of each byte, to copy from.
  };

  Sequencer(bootstrap::Group& group, Device& device, const Workspace& workspace, Memory host_memory,
            const Topology& topology, TimelineMemory* timeline);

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

  /// Completes a team's arguments for one launch. `call` is a fingerprint of the call's own. For a
  /// grid of more than Topology::waiting_blocks, it first enqueues a barrier to wait in its place.
  void fill_team_args(TeamArgs& team, Channel& channel, const Kernel& kernel, const Plan& plan,
                      u64 call, Stream stream);

  /// Gives it the kernel of those barriers.
  void wait_with(const Kernel& barrier) { barrier_ = &barrier; }
  void enqueue_barrier(const Kernel& barrier, Channel& channel, u64 mark, const Poison& output,
                       Stream stream);

  /// Completes the arguments of a kernel that waits for no peer. Only one that is `ordered` follows
  /// other streams.
  void fill_local_args(TeamArgs& team, const Kernel& kernel, Stream stream, bool ordered);

  /// Whether a kernel that fills the multiprocessors may be resident beside another through PDL.
  [[nodiscard]] bool can_overlap_heavy_kernels() const;

  /// Launches a kernel whose teams' arguments have been filled in.
  template <class Args>
  void launch(const Kernel& kernel, int blocks, int threads, const Args& args, Stream stream,
              std::span<const Extent> buffers) {
    launch(
        {kernel.entry.get(), blocks, threads, std::as_bytes(std::span(&args, 1)), stream, buffers},
        true);
  }
  /// A kernel is `counted` unless it waits for no peer and is not ordered.
  void launch(const Launch& what, bool counted) {
    device_.launch(what);
    if (counted && !capturing_) counted_blocks_ += what.blocks;
  }

  /// Enqueues a kernel that poisons `output` if the communicator has failed by then. Only one that
  /// is `ordered` follows other streams.
  void poison_if_failed(const Kernel& barrier, const Poison& output, Stream stream, bool ordered);
  /// Poisons an output with no kernel of jitccl's, since after a failure none can be loaded.
  void poison(const Poison& output, Stream stream);

  /// What every launch has in common.
  [[nodiscard]] const TeamArgs& team() const { return team_; }
  /// Makes this one's kernels fail with those of `other`.
  void share_failures(const Sequencer& other) {
    team_.home = other.team_.home;
    team_.host = other.team_.host;
  }

  /// Throws if a kernel or a step on the host has failed. Any thread may call it.
  void check() {
    if (std::atomic_ref(team_.host->failure).load(std::memory_order_relaxed) != 0) {
      trade_failures(*team_.host, group_);
    }
    group_.check();
  }
  [[nodiscard]] bool has_failed() const {
    return group_.failure() != nullptr ||
           std::atomic_ref(team_.host->failure).load(std::memory_order_relaxed) != 0;
  }
  /// How many blocks count as finished once all launches have ended. It is unknown if there are
  /// graphs, which may be replayed at any time.
  [[nodiscard]] std::optional<u64> launched_blocks() const {
    return capture_id_ == 0 ? std::optional(counted_blocks_) : std::nullopt;
  }
  /// Says that the graphs are gone, where `launched_blocks` was known before they were captured.
  void forget_graphs() { capture_id_ = 0; }
  /// Says that the workspace is about to start afresh, and its count of finished blocks with it.
  void forget_blocks() { counted_blocks_ = 0; }
  void release() { host_memory_.reset(); }

 private:
  bootstrap::Group& group_;
  Device& device_;
  Memory host_memory_;
  const Topology& topology_;
  TeamArgs team_;  ///< The team of all ranks.
  const Kernel* barrier_ = nullptr;
  bool capturing_ = false;
  u64 counted_blocks_ = 0;
  Stream eager_stream_ = nullptr;
  Stream captured_stream_ = nullptr;
  std::uint64_t capture_id_ = 0;
};

}  // namespace jitccl
