#include "runtime/engine/barrier.hpp"
#include "runtime/ops/across_nodes.hpp"

namespace jitccl {
namespace {

Outputs outputs(const Engine& /*engine*/, const Call& /*call*/) { return {}; }

void within_node(Engine& engine, const Call& call) { enqueue_barrier(engine, call.stream); }

void over_rails(Engine& engine, const Call& call) {
  multinode::Multinode& nodes = *engine.multinode;
  nodes.watchdog().follow(call.stream);
  within_node(engine, call);
  nodes.along_rail(nodes.mark_of(kBarrier, DType::u8, {}, 0), call.stream, {});
  nodes.watchdog().seal(call.stream);
}

}  // namespace

const Implementation ops::kBarrier{Implementation::all_ranks, no_facts, outputs, within_node,
                                   over_rails};

}  // namespace jitccl
