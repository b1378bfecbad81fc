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
  const Extent written = tensors.of[call.op.gathers_input ? Tensors::gathered : Tensors::output];
  RegisteredSlice shared;
  if (written.bytes != 0 && !call.op.scatters_output) {
    shared = engine.buffers.find(written.data, written.bytes);
    if (!shared) {
      const auto traded = engine.share_if_captured({written}, false, stream, [] { return true; });
      if (traded) shared = traded->slices[0];
    }
  }
  const RegisteredSlice scratch = reserve_scratch(
      engine, call.op, fused_scratch_bytes(call, static_cast<bool>(shared)), stream);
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
  KernelLaunch kernel(engine, call, tensors, plan, !call.op.reduces());
  kernel.load();
  reserve_scratch(engine, call.op, call.product_bytes(), stream);
  void* const product = engine.scratch.data();
  void* const output = const_cast<void*>(tensors.of[Tensors::output].data);
  kernel.write_to({product, call.product_bytes()});
  kernel.run_plain(stream, true);

  jitccl::enqueue(engine, {implementation_of(call.op.collective->id),
                           product,
                           output,
                           call.shape.m * call.shape.n,
                           call.output_dtype,
                           stream,
                           {.epilogue = call.op.reduces() ? call.epilogue_of_sum() : Epilogue{}}});
}

/// Across nodes every operation is the unfused pair.
GemmOptions unfused(GemmOptions options) {
  if (options.algorithm == Algorithm::fused || options.algorithm == Algorithm::automatic) {
    options.algorithm = Algorithm::unfused;
  }
  return options;
}

bool crosses_nodes(const Engine& engine, const GemmOperation& op, const GemmOptions& options) {
  return engine.multinode && op.communicates() && unfused(options).algorithm != options.algorithm;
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
    for (const Specialization& kernel : call.kernels(engine.topology)) {
      if (kernel.op == kGemm.id) engine.kernels.get(kernel);
    }
  };
  engine.multinode->load_once(key, stream, std::cref(load));
}

void enqueue(Engine& engine, const GemmOperation& op, const void* input, const void* weight,
             void* output, GemmShape shape, DType dtype, const GemmOptions& options,
             Stream stream) {
  if (crosses_nodes(engine, op, options)) {
    enqueue(engine, op, input, weight, output, shape, dtype, unfused(options), stream);
    return;
  }
  const Problem call(op, shape, dtype, options, engine.world());
  const Tensors tensors(call, engine.rank(), input, weight, output);
  const Plan chosen = gemm::plan(call.op, engine.topology, call.request());

  if (engine.multinode && op.communicates()) load_across_nodes(engine, call, stream);
  if (chosen.method->algorithm == Algorithm::fused) {
    run_fused(engine, call, tensors, chosen, stream);
  } else if (call.world == 1 && options.gathered == nullptr) {
    KernelLaunch kernel(engine, call, tensors, chosen, true);
    kernel.load_alone();
    kernel.run_plain(stream, op.communicates());
  } else if (op.gathers_input) {
    gather_then_multiply(engine, call, tensors, chosen, stream);
  } else {
    multiply_then_exchange(engine, call, tensors, chosen, stream);
  }
}

void enqueue_call(Engine& engine, const Call& call) {
  const auto& [op, weight, shape, options] = std::get<GemmArguments>(call.more);
  enqueue(engine, *op, call.input, weight, call.output, shape, call.dtype, options, call.stream);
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

void prepare_kernels(Engine& engine, Op op, DType dtype, const ReduceOptions& options) {
  prepare(engine, of(op), kEmptyShape, dtype,
          {.epilogue = options.epilogue, .algorithm = options.algorithm});
}

}  // namespace

void submit(Communicator& comm, Op op, const void* input, const void* weight, void* output,
            GemmShape shape, DType dtype, Stream stream, const GemmOptions& options) {
  submit(EngineAccess::of(comm, stream),
         {implementation_of(op), input, output, 0, dtype, stream, kUsualOptions,
          GemmArguments{&of(op), weight, shape, options}});
}

void prepare(Engine& engine, const GemmOperation& op, GemmShape largest, DType dtype,
             const GemmOptions& options) {
  if (crosses_nodes(engine, op, options)) {
    prepare(engine, op, largest, dtype, unfused(options));
    return;
  }
  const Problem call(op, largest, dtype, options, engine.world());
  bool needs_workspace = call.world > 1;
  if (engine.multinode && op.communicates()) {
    load_across_nodes(engine, call, engine.stream_after_all());
    prepare_collective(engine, op.collective->id, call.output_dtype,
                       {.epilogue = call.op.reduces() ? call.epilogue_of_sum() : Epilogue{}});
  } else {
    for (const Specialization& kernel : call.kernels(engine.topology)) {
      engine.kernels.get(kernel);
      needs_workspace = needs_workspace || kernel.algorithm == Algorithm::fused;
    }
  }
  if (!needs_workspace) return;
  const std::size_t of_pair = op.gathers_input ? call.gathered_bytes() : call.product_bytes();
  reserve_scratch(engine, call.op, std::max(of_pair, fused_scratch_bytes(call, false)),
                  std::nullopt);
}

}  // namespace jitccl::gemm

namespace jitccl {

const Implementation ops::kPlainGemm{
    Implementation::own_rank, no_facts,           gemm::outputs,
    gemm::enqueue_call,       gemm::enqueue_call, gemm::prepare_kernels};
const Implementation ops::kGemmWithCollective{
    Implementation::all_ranks, gemm::facts,        gemm::outputs,
    gemm::enqueue_call,        gemm::enqueue_call, gemm::prepare_kernels};

}  // namespace jitccl
