#pragma once

#include "runtime/engine/engine.hpp"

namespace jitccl {

/// Its module also has the small kernels that serve other operations. Collective at its first use.
const Kernel& barrier_kernel(Engine& engine);
/// A barrier of the node's ranks. Those whose `mark`s differ fail with a mismatch. After a failure
/// it poisons `output`.
void enqueue_barrier(Engine& engine, Stream stream, std::uint64_t mark = 0,
                     const Poison& output = {});
/// Collective, for set-up: loads the barrier if a grid can exceed Topology::waiting_blocks.
void prepare_to_wait(Engine& engine);

}  // namespace jitccl
