#include "runtime/engine/compare.hpp"

#include <algorithm>

#include "templates/custom_abi.cuh"

namespace jitccl {

void enqueue_comparison(Engine& engine, const Kernel& kernel, std::span<const Extent> tensors,
                        Stream stream, bool for_call_check) {
  if (!kernel.compare) return;
  Channel& channel = engine.workspace.all;
  CompareArgs args{.call = {.sources = channel.mailbox}};
  if (for_call_check) args.total = &engine.sequencer.team().home->contents;
  std::size_t largest = 0;
  u64 sizes = 0;
  for (std::size_t k = 0; k < tensors.size(); ++k) {
    args.tensors[k] = {tensors[k].data, tensors[k].bytes};
    largest = std::max(largest, tensors[k].bytes);
    sizes = fingerprint({sizes, tensors[k].bytes});
  }
  if (largest == 0) return;

  // Every GEMM's block has at least as many threads. Each takes a row of the mailbox.
  constexpr int kThreads = 128;
  const std::size_t blocks =
      std::min({largest / kPackBytes / kThreads + 1, channel.mailbox_rows() / kThreads,
                static_cast<std::size_t>(engine.topology.max_blocks)});
  const Plan plan{.threads = kThreads, .blocks = static_cast<int>(blocks)};
  engine.sequencer.fill_team_args(args.call.team, channel, kernel, plan, sizes, stream);
  engine.sequencer.launch({kernel.compare.get(), plan.blocks, plan.threads,
                           std::as_bytes(std::span(&args, 1)), stream, tensors},
                          true);
}

}  // namespace jitccl
