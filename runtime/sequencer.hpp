#pragma once

#include <initializer_list>

#include "runtime/kernel_table.hpp"
#include "runtime/memory/workspace.hpp"
#include "runtime/ops/plan.hpp"

namespace jitccl {

/// Stands for a call in the flags that ranks trade, so that they notice if their calls differ.
inline u64 fingerprint(const Kernel& kernel, std::initializer_list<u64> facts) {
  u64 mixed = kernel.id;
  for (const u64 fact : facts) mixed = (mixed ^ mixed >> 32 ^ fact) * 0x9E37'79B9'7F4A'7C15;
  return mixed != 0 ? mixed : 1;
}

/// Launches a communicator's kernels in order, and hears of their failures.
class Sequencer {
 public:
  Sequencer(bootstrap::Group& group, Device& device, const Workspace& workspace,
            Memory host_failure, const Topology& topology);

  /// Fills in `args.team` and launches.
  template <class Args>
  void launch(const Kernel& kernel, const Plan& plan, u64 fingerprint, Args& args, Stream stream) {
    args.team = enter(kernel, fingerprint, stream);
    device_.launch({kernel.entry.get(), plan.blocks, plan.threads,
                    std::as_bytes(std::span(&args, 1)), stream});
    if (args.team.counted) counted_blocks_ += plan.blocks;
  }

  /// Throws if a kernel or a step on the host has failed.
  void check();
  void release() { host_failure_.reset(); }

 private:
  TeamArgs enter(const Kernel& kernel, u64 fingerprint, Stream stream);
  [[nodiscard]] Error describe(const Failure& failure) const;

  bootstrap::Group& group_;
  Device& device_;
  Memory host_failure_;
  TeamArgs team_{};
  u64 counted_blocks_ = 0;
  Stream eager_stream_ = nullptr;
  Stream captured_stream_ = nullptr;
  std::uint64_t capture_id_ = 0;
};

}  // namespace jitccl
