#pragma once

#include "collectives/reduce_parts.cuh"
#include "sync/call_check.cuh"
#include "sync/team.cuh"

namespace jitccl {

/// Ends once every rank's stream has reached it. One module serves every world size, so a process
/// that has it can set up another communicator without waiting for running kernels.
JITCCL_DEVICE void barrier(const CollectiveArgs& args) {
  Team<kMaxRanks> team(args);
  team.handshake(args.team.world);
}

/// Follows a copy or a call of NCCL, which go on after a failure and leave plausible data.
JITCCL_DEVICE void poison_if_failed(const PoisonArgs& args) {
  // A failure that only some threads see is later than the step, whose results were right.
  if (!Waiter(args.team, 0).healthy()) {
    report_failure(args.team);
#pragma unroll 1
    for (u64 i = thread_index(); i < stretches_of(args.poison[0]); i += thread_count()) {
      poison_stretch(args.poison[0], i);
    }
  }
  count_ended_block(args.team);
}

}  // namespace jitccl

JITCCL_KERNEL(jitccl::kMaxThreads, 1) jitccl_poison(JITCCL_ARGS(jitccl::PoisonArgs) args) {
  jitccl::poison_if_failed(args);
}

/// Set-up stores to each peer and loads from it with this, which waits for nothing.
JITCCL_KERNEL(64, 1) jitccl_copy_words(JITCCL_ARGS(jitccl::CopyWordsArgs) args) {
  const jitccl::u32 i = jitccl::thread_index();
  jitccl::store_relaxed(args.to[i], jitccl::load_relaxed(args.from[i]));
}
