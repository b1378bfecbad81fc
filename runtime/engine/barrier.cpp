#include "runtime/engine/barrier.hpp"

#include "runtime/dispatch/registry.hpp"

namespace jitccl {

const Kernel& barrier_kernel(Engine& engine) {
  return engine.kernels.get({.op = Op::barrier, .algorithm = Algorithm::push});
}

void enqueue_barrier(Engine& engine, Stream stream, std::uint64_t mark, const Poison& output) {
  const Kernel& kernel = barrier_kernel(engine);
  const Plan chosen = plan(kBarrier, engine.topology, {});
  CollectiveArgs args{.poison = {output}};
  engine.sequencer.fill_team_args(args.team, engine.workspace.all, kernel, chosen, mark, stream);
  engine.sequencer.launch(kernel, chosen.blocks, chosen.threads, args, stream,
                          std::array{Extent{output.data, output.bytes}});
}

}  // namespace jitccl
