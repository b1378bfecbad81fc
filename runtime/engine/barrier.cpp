#include "runtime/engine/barrier.hpp"

#include <fmt/core.h>

#include "runtime/base/log.hpp"

namespace jitccl {

const Kernel& barrier_kernel(Engine& engine) {
  return engine.kernels.get(barrier_specialization());
}

void enqueue_barrier(Engine& engine, Stream stream, std::uint64_t mark, const Poison& output) {
  engine.sequencer.enqueue_barrier(barrier_kernel(engine), engine.workspace.all, mark, output,
                                   stream);
}

void prepare_to_wait(Engine& engine) {
  Topology& topology = engine.topology;
  if (topology.max_blocks <= topology.waiting_blocks) return;
  if (const Kernel* const barrier = engine.kernels.get_if_available(barrier_specialization())) {
    engine.sequencer.wait_with(*barrier);
    return;
  }
  topology.max_blocks = topology.waiting_blocks;
  log(LogLevel::warning,
      fmt::format("ranks that share a GPU keep to {} blocks each, since one can neither find nor "
                  "compile the barrier's kernel. For full speed, warm --op barrier too",
                  topology.max_blocks));
}

}  // namespace jitccl
