#include "runtime/ops/across_nodes.hpp"
#include "runtime/ops/transfer.hpp"

namespace jitccl {
namespace {

Rows whole_of(const Call& call) { return {1, byte_count(kAllReduce, call.count(), call.dtype)}; }

Outputs outputs(const Engine& engine, const Call& call) {
  return one_output(engine, call, whole_of(call).bytes);
}

void within_node(Engine& engine, const Call& call) {
  Transfer(engine, kAllReduce, call.input, call.output, call.dtype, whole_of(call)).enqueue(call);
}

void over_rails(Engine& engine, const Call& call) {
  const Rows whole = whole_of(call);
  check_buffers(kAllReduce, call.input, call.output, call.dtype, whole, {}, engine.rank(),
                engine.world());
  across_nodes::begin(engine, kAllReduce, call.dtype, call.options, call.stream);
  const auto sum = [&](void* total, u64 mark) {
    across_nodes::sum_to_all(engine, call.input, total, whole.bytes, call.dtype, call.options, mark,
                             call.stream);
  };
  across_nodes::finish(engine, kAllReduce, call, whole, std::cref(sum));
}

}  // namespace

const Implementation ops::kAllReduce{
    Implementation::all_ranks, no_facts, outputs, within_node, over_rails,
    prepare_collective,        as_it_is};

}  // namespace jitccl
