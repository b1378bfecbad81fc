#pragma once

#include "sync/failure.cuh"

/// Every module has this second kernel. When a caller changes streams, it holds the new stream
/// until the earlier calls have ended. An event would cost every call time, or else need the old
/// stream, which the caller may have destroyed.
JITCCL_KERNEL(64, 1) jitccl_gate(JITCCL_ARGS(jitccl::GateArgs) args) {
  jitccl::await_previous_kernel();  // The call behind the gate waits for nothing else.
  const jitccl::Timed timed(args.team, args.activity, args.blocks == 0);
  jitccl::Waiter waiter(args.team, 0);
  waiter.wait(jitccl::Timeout::later, args.team.rank,
              [&] { return jitccl::load_acquire(&args.team.home->finished) >= args.blocks; });
  if (!waiter.healthy()) jitccl::report_failure(args.team);
}
