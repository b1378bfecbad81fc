#include "runtime/ops/gemm/enqueue.hpp"

#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/plan.hpp"
#include "runtime/multinode/multinode.hpp"
#include "runtime/ops/gemm/launch.hpp"

namespace jitccl::gemm {
namespace {

void run_fused(Engine& engine, const Problem& call, const Tensors& tensors, const Plan& plan,
               Stream stream) {
  KernelLaunch kernel(engine, call, tensors, plan, true);
  kernel.load();
  const Extent written =
      tensors.of[call.op.id == Op::all_gather_gemm ? Tensors::gathered : Tensors::output];
  RegisteredSlice shared;
  if (written.bytes != 0 && call.op.id != Op::gemm_reduce_scatter) {
    shared = engine.buffers.find(written.data, written.bytes);
  }
  // Growing moves the table's entries, so the buffer is looked up again.
  const RegisteredSlice scratch = reserve_scratch(
      engine, call.op, fused_scratch_bytes(call, static_cast<bool>(shared)), stream);
  if (shared) shared = engine.buffers.find(written.data, written.bytes);
  kernel.run_fused(shared, scratch, stream);
}

void gather_then_multiply(Engine& engine, const Problem& call, const Tensors& tensors,
                          const Plan& plan, Stream stream) {
  KernelLaunch kernel(engine, call, tensors, plan, true);
  kernel.load();
  void* gathered = call.options.gathered;
  if (gathered == nullptr) {
    reserve_scratch(engine, call.op, call.gathered_bytes(), stream);
    gathered = engine.scratch.data();
  }
  jitccl::enqueue(engine, {ops::kAllGather, tensors.of[Tensors::input].data, gathered,
                           call.shard_rows() * call.shape.k, call.dtype, stream});
  kernel.read_from({gathered, call.gathered_bytes()});
  kernel.run_plain(stream, true);
}

void multiply_then_exchange(Engine& engine, const Problem& call, const Tensors& tensors,
                            const Plan& plan, Stream stream) {
  KernelLaunch kernel(engine, call, tensors, plan, !reduces(call.op));
  kernel.load();
  reserve_scratch(engine, call.op, call.product_bytes(), stream);
  void* const product = engine.scratch.data();
  void* const output = const_cast<void*>(tensors.of[Tensors::output].data);
  kernel.write_to({product, call.product_bytes()});
  kernel.run_plain(stream, true);

  const std::size_t count = call.shape.m * call.shape.n;
  if (call.op.id == Op::gemm_all_to_all) {
    jitccl::enqueue(engine, {ops::kAllToAll, product, output, count, call.output_dtype, stream});
  } else if (call.op.id == Op::gemm_all_reduce) {
    jitccl::enqueue(engine, {ops::kAllReduce,
                             product,
                             output,
                             count,
                             call.output_dtype,
                             stream,
                             {.epilogue = call.epilogue_of_sum()}});
  } else {
    jitccl::enqueue(engine, {ops::kReduceScatter,
                             product,
                             output,
                             count,
                             call.output_dtype,
                             stream,
                             {.epilogue = call.epilogue_of_sum()}});
  }
}

/// Across nodes every operation is the unfused pair.
GemmOptions unfused(GemmOptions options) {
  if (options.algorithm == Algorithm::fused || options.algorithm == Algorithm::automatic) {
    options.algorithm = Algorithm::unfused;
  }
  return options;
}

bool crosses_nodes(const Engine& engine, Op op, const GemmOptions& options) {
  return engine.multinode && op != Op::gemm && unfused(options).algorithm != options.algorithm;
}

/// Every tiling at once, since the nodes agree on a first use but not on their plans.
void load_across_nodes(Engine& engine, const Problem& call, Stream stream) {
  const custom::CodeRef code = custom::Access::code(call.epilogue());
  const Tiling& tiling = call.options.tiling;
  const u64 key = fingerprint({static_cast<u64>(call.op.id), static_cast<u64>(call.dtype),
                               static_cast<u64>(call.output_dtype),
                               static_cast<u64>(call.options.layout), static_cast<u64>(tiling.m),
                               static_cast<u64>(tiling.n), code ? code->digest.low : 0});
  const auto load = [&] {
    for (const auto& [kernel, its_code] : call.kernels(engine.topology)) {
      if (kernel.op == Op::gemm) engine.kernels.get(kernel, its_code);
    }
  };
  engine.multinode->load_once(key, stream, std::cref(load));
}

void enqueue(Engine& engine, Op op, const void* input, const void* weight, void* output,
             GemmShape shape, DType dtype, const GemmOptions& options, Stream stream) {
  if (crosses_nodes(engine, op, options)) {
    enqueue(engine, op, input, weight, output, shape, dtype, unfused(options), stream);
    return;
  }
  const Problem call(operation(op), shape, dtype, options, engine.world());
  const Tensors tensors(call, engine.rank(), input, weight, output);
  const Plan chosen = gemm::plan(call.op, engine.topology, call.request());

  if (engine.multinode && op != Op::gemm) load_across_nodes(engine, call, stream);
  if (chosen.method->algorithm == Algorithm::fused) {
    run_fused(engine, call, tensors, chosen, stream);
  } else if (call.world == 1 && options.gathered == nullptr) {
    KernelLaunch kernel(engine, call, tensors, chosen, true);
    kernel.load_alone();
    kernel.run_plain(stream, op != Op::gemm);
  } else if (op == Op::all_gather_gemm) {
    gather_then_multiply(engine, call, tensors, chosen, stream);
  } else {
    multiply_then_exchange(engine, call, tensors, chosen, stream);
  }
}

void enqueue_call(Engine& engine, const Call& call) {
  const auto& [op, weight, shape, options] = std::get<GemmArguments>(call.more);
  enqueue(engine, op->id, call.input, weight, call.output, shape, call.dtype, options, call.stream);
}

u64 facts(const Call& call) {
  const auto& gemm = std::get<GemmArguments>(call.more);
  return fingerprint({static_cast<u64>(gemm.op->id), gemm_facts(gemm.shape, call.dtype)});
}

Outputs outputs(const Engine& engine, const Call& call) {
  const auto& [op, weight, shape, options] = std::get<GemmArguments>(call.more);
  const Problem problem(*op, shape, call.dtype, options, engine.world());
  const auto [output, gathered] = Tensors(problem, engine.rank(), call.input, weight, call.output)
                                      .outputs(engine.topology.family, problem);
  return {output, gathered};
}

}  // namespace

Function method_of(Op op) {
  constexpr std::array<std::pair<Op, Function>, 5> kFunctions{
      {{Op::gemm, &Communicator::gemm},
       {Op::all_gather_gemm, &Communicator::all_gather_gemm},
       {Op::gemm_reduce_scatter, &Communicator::gemm_reduce_scatter},
       {Op::gemm_all_to_all, &Communicator::gemm_all_to_all},
       {Op::gemm_all_reduce, &Communicator::gemm_all_reduce}}};
  for (const auto& [id, function] : kFunctions) {
    if (id == op) return function;
  }
  refuse(operation(op), "it is no GEMM");
}

void prepare(Engine& engine, Op op, GemmShape largest, DType dtype, const GemmOptions& options) {
  const Operation& description = operation(op);
  if (description.fusion == nullptr) refuse(description, "only a GEMM is prepared with a shape");
  if (crosses_nodes(engine, op, options)) {
    prepare(engine, op, largest, dtype, unfused(options));
    return;
  }
  const Problem call(description, largest, dtype, options, engine.world());
  bool needs_workspace = call.world > 1;
  if (engine.multinode && op != Op::gemm) {
    load_across_nodes(engine, call, engine.stream_after_all());
    jitccl::prepare(engine, description.fusion->collective, call.output_dtype,
                    {.epilogue = reduces(call.op) ? call.epilogue_of_sum() : Epilogue{}});
  } else {
    for (const auto& [kernel, code] : call.kernels(engine.topology)) {
      engine.kernels.get(kernel, code);
      needs_workspace = needs_workspace || kernel.algorithm == Algorithm::fused;
    }
  }
  if (!needs_workspace) return;
  const std::size_t of_pair =
      op == Op::all_gather_gemm ? call.gathered_bytes() : call.product_bytes();
  reserve_scratch(engine, call.op, std::max(of_pair, fused_scratch_bytes(call, false)),
                  std::nullopt);
}

}  // namespace jitccl::gemm

namespace jitccl {

const Implementation ops::kPlainGemm{Implementation::own_rank, no_facts, gemm::outputs,
                                     gemm::enqueue_call, gemm::enqueue_call};
const Implementation ops::kGemmWithCollective{Implementation::all_ranks, gemm::facts, gemm::outputs,
                                              gemm::enqueue_call, gemm::enqueue_call};

}  // namespace jitccl
