#include "runtime/engine/barrier.hpp"
#include "runtime/ops/across_nodes.hpp"
#include "runtime/ops/transfer.hpp"

namespace jitccl {
namespace {

Rows whole_of(const Call& call) { return {1, byte_count(kBroadcast, call.count(), call.dtype)}; }
/// Only the root needs an input.
const void* input_of(const Call& call) { return call.input != nullptr ? call.input : call.output; }

Outputs outputs(const Engine& engine, const Call& call) {
  return one_output(engine, call, whole_of(call).bytes);
}

void within_node(Engine& engine, const Call& call) {
  const int root = std::get<Root>(call.more).rank;
  check_rank(kBroadcast, "root", root, engine.topology.world);
  Transfer transfer(engine, kBroadcast, input_of(call), call.output, call.dtype, whole_of(call));
  transfer.pass_input_through_output();  // The other ranks may have given no input.
  transfer.enqueue(call, root);
}

void over_rails(Engine& engine, const Call& call) {
  multinode::Multinode& nodes = *engine.multinode;
  const int root = std::get<Root>(call.more).rank;
  const Rows whole = whole_of(call);
  check_rank(kBroadcast, "root", root, engine.world());
  check_buffers(kBroadcast, input_of(call), call.output, call.dtype, whole, {}, engine.rank(),
                engine.world());
  across_nodes::begin(engine, kBroadcast, call.dtype, call.options, call.stream);
  const int local_root = nodes.layout().local_rank_of(root);
  const auto cross = [&] {
    if (engine.group.rank() != local_root) return;
    nodes.rail().broadcast(input_of(call), call.output, whole.bytes, nodes.layout().node_of(root),
                           call.stream);
  };
  enqueue_barrier(engine, call.stream);
  nodes.along_rail(nodes.mark_of(kBroadcast, call.dtype, whole, root), call.stream,
                   std::cref(cross));
  within_node(
      engine,
      {call.how, nullptr, call.output, call.shape, call.dtype, call.stream, {}, Root{local_root}});
}

Call trial(const Call& call, const void* /*zeros*/) {
  Call completed = call;
  completed.more = Root{0};
  return completed;
}

}  // namespace

const Implementation ops::kBroadcast{
    Implementation::all_ranks, no_facts, outputs, within_node, over_rails,
    prepare_collective,        trial};

}  // namespace jitccl
