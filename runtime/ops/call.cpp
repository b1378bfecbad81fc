#include "runtime/ops/call.hpp"

#include "runtime/base/log.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/multinode/multinode.hpp"
#include "runtime/ops/across_nodes.hpp"
#include "runtime/ops/links.hpp"
#include "runtime/ops/self_tuning.hpp"

namespace jitccl {

void submit(Engine& engine, const Call& call) {
  const Implementation& how = call.how;
  try {
    const auto lock = how.scope == Implementation::all_ranks
                          ? engine.begin_collective(how.facts(call))
                      : how.scope == Implementation::two_ranks ? engine.begin()
                                                               : engine.begin_local();
    enqueue(engine, call);
  } catch (const std::exception&) {  // A callback may pass the failure on as its own kind.
    if (engine.group.failure() == nullptr || engine.is_in_forked_child()) throw;
    engine.stop_kernels();
    const auto lock = engine.lock();
    attempt([&] {
      for (const Poison& output : how.outputs(engine, call)) {
        engine.sequencer.poison(output, call.stream);
      }
      const auto* const batch = std::get_if<Messages>(&call.more);
      for (const Receive& receive : batch != nullptr ? batch->receives : Messages{}.receives) {
        engine.sequencer.poison(output_of(engine, receive), call.stream);
      }
    });
    if (engine.multinode && how.scope == Implementation::all_ranks) {
      attempt([&] { engine.multinode->pass_on_failure(call.stream); });
    }
    throw;
  }
}

void count_refused_call(Communicator& comm, Op op, Link link) {
  Engine& engine = EngineAccess::of(comm);
  // After a failure no more calls pair, and the failure is left for the caller to collect.
  const Implementation::Scope scope = implementation_of(op).scope;
  if (engine.has_failed() || scope == Implementation::own_rank) return;
  if (scope == Implementation::two_ranks) {
    const auto lock = engine.begin();
    count_on_links(engine, link);
  } else {
    static_cast<void>(engine.begin_collective());
  }
}

void prepare_collective(Engine& engine, Op op, DType dtype, const ReduceOptions& options) {
  if (!engine.multinode) {
    prepare_within_node(engine, op, dtype, options);
    tune_if_due(engine, op, dtype, options);
    return;
  }
  Stream stream = engine.stream_after_all();
  across_nodes::begin(engine, operation(op), dtype, options, stream);
  engine.device->synchronize(stream);
  engine.sequencer.check();
}

void prepare_within_node(Engine& engine, Op op, DType dtype, const ReduceOptions& options) {
  if (op == Op::send_recv) {
    engine.kernels.prepare_links();
    return;
  }
  Topology topology = engine.topology;
  if (topology.tunes_itself) topology.tuned_rules.clear();
  const auto algorithms = options.algorithm == Algorithm::automatic
                              ? reachable_algorithms(operation(op), topology)
                              : std::vector{options.algorithm};
  Specialization kernel{
      op, {}, dtype, options.reduce, topology.world, {}, custom::Access::code(options.epilogue)};
  for (const Algorithm algorithm : algorithms) {
    kernel.algorithm = algorithm;
    engine.kernels.get(kernel);
    kernel.algorithm = operation(op).method(algorithm).stand_in;
    if (kernel.algorithm != algorithm) engine.kernels.get_if_available(kernel);
  }
}

Plan plan_call(const Engine& engine, Specialization kernel, Request request) {
  const Operation& op = operation(kernel.op);
  const Plan chosen = plan(op, engine.topology, request);
  if (!engine.topology.tunes_itself || tuned_rules(op, engine.topology).empty()) return chosen;
  kernel.algorithm = chosen.method->algorithm;
  if (engine.kernels.has(kernel)) return chosen;
  request.skips_tuned_rules = true;
  return plan(op, engine.topology, request);
}

GraphBuffers::Shared reach(Engine& engine, const Operation& op, const Request& request,
                           Stream stream, const GraphBuffers::Buffers& buffers, bool is_in_place) {
  if (buffers[0].bytes == 0) return {};
  GraphBuffers::Shared found{{}, is_in_place};
  GraphBuffers::Buffers plain;
  for (std::size_t k = 0; k < buffers.size(); ++k) {
    const Extent& one = buffers.at(k);
    if (one.bytes != 0) found.slices.at(k) = engine.buffers.find(one.data, one.bytes);
    if (!found.slices.at(k)) plain.at(k) = one;
  }
  if (plain[0].bytes + plain[1].bytes == 0) return found;
  auto shared = engine.share_if_captured(
      plain, is_in_place, stream, [&] { return gains_from_sharing(op, engine.topology, request); });
  if (!shared) return {};
  for (std::size_t k = 0; k < buffers.size(); ++k) {
    if (found.slices.at(k)) shared->slices.at(k) = found.slices.at(k);
  }
  return *shared;
}

u64 shape_facts(const Call& call) {
  const auto extents = call.shape.extents();
  const int dim = call.options.dim;
  u64 facts = fingerprint({static_cast<u64>(dim < 0 ? dim + std::ssize(extents) : dim)});
  for (const std::size_t extent : extents) facts = fingerprint({facts, extent});
  return facts;
}

}  // namespace jitccl
