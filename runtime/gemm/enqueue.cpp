#include "runtime/gemm/enqueue.hpp"

#include <fmt/core.h>

#include "jit/text.hpp"
#include "runtime/gemm/launch.hpp"
#include "runtime/gemm/operations.hpp"
#include "runtime/gemm/plan.hpp"
#include "runtime/ops/arguments.hpp"
#include "runtime/ops/collectives.hpp"

namespace jitccl::gemm {
namespace {

/// Collective, if the scratch memory has to grow.
Place reserve(Engine& engine, const Operation& op, std::size_t bytes, bool capturing) {
  if (bytes == 0) return {};
  if (capturing && bytes > engine.scratch.size()) {
    refuse(op, fmt::format("it needs {} of workspace, which cannot be allocated during graph "
                           "capture. Call prepare with this shape first, or run it once",
                           text::format_size(bytes)));
  }
  engine.scratch.reserve(engine.buffers, bytes);
  if (capturing) engine.scratch.note_capture();
  const Place place = engine.buffers.find(engine.scratch.data(), bytes);
  if (!place) {
    engine.group.fail({ErrorCode::mismatch,
                       fmt::format("{}: the ranks have different shapes or options", op.name)});
  }
  return place;
}

Place reserve_for(Engine& engine, const Call& call, std::size_t bytes, Stream stream) {
  return reserve(engine, call.op, bytes, bytes != 0 && engine.device->capture_id(stream) != 0);
}

void run_fused(Engine& engine, const Call& call, const Tensors& tensors, const Plan& plan,
               Stream stream) {
  KernelLaunch kernel(engine, call, tensors, plan, true);
  kernel.load();
  const Extent written =
      tensors.of[call.op.id == Op::all_gather_gemm ? Tensors::gathered : Tensors::output];
  Place shared;
  if (written.bytes != 0 && call.op.id != Op::gemm_reduce_scatter) {
    shared = engine.buffers.find(written.data, written.bytes);
  }
  // Growing moves the table's entries, so the buffer is looked up again.
  const Place scratch =
      reserve_for(engine, call, fused_scratch_bytes(call, static_cast<bool>(shared)), stream);
  if (shared) shared = engine.buffers.find(written.data, written.bytes);
  kernel.run_fused(shared, scratch, stream);
}

void gather_then_multiply(Engine& engine, const Call& call, const Tensors& tensors,
                          const Plan& plan, Stream stream) {
  KernelLaunch kernel(engine, call, tensors, plan, true);
  kernel.load();
  void* gathered = call.options.gathered;
  if (gathered == nullptr) {
    reserve_for(engine, call, call.gathered_bytes(), stream);
    gathered = engine.scratch.data();
  }
  enqueue_exchange(engine, kAllGather, tensors.of[Tensors::input].data, gathered,
                   call.shard_rows() * call.shape.k, call.dtype, {}, stream);
  kernel.read_from({gathered, call.gathered_bytes()});
  kernel.run_plain(stream, true);
}

void multiply_then_exchange(Engine& engine, const Call& call, const Tensors& tensors,
                            const Plan& plan, Stream stream) {
  KernelLaunch kernel(engine, call, tensors, plan, !reduces(call.op));
  kernel.load();
  reserve_for(engine, call, call.product_bytes(), stream);
  void* const product = engine.scratch.data();
  void* const output = const_cast<void*>(tensors.of[Tensors::output].data);
  kernel.write_to({product, call.product_bytes()});
  kernel.run_plain(stream, true);

  const std::size_t count = call.shape.m * call.shape.n;
  if (call.op.id == Op::gemm_all_to_all) {
    enqueue_exchange(engine, kAllToAll, product, output, count, call.output_dtype, {}, stream);
  } else if (call.op.id == Op::gemm_all_reduce) {
    enqueue_all_reduce(engine, product, output, count, call.output_dtype,
                       {.epilogue = call.epilogue_of_sum()}, stream);
  } else {
    enqueue_reduce_scatter(engine, product, output, count, call.output_dtype,
                           {.epilogue = call.epilogue_of_sum()}, stream);
  }
}

}  // namespace

void enqueue(Engine& engine, Op op, const void* input, const void* weight, void* output,
             GemmShape shape, DType dtype, const GemmOptions& options, Stream stream) {
  const Call call(operation(op), shape, dtype, options, engine.topology.world);
  const Tensors tensors(call, engine.group.rank(), input, weight, output);
  const Plan chosen = gemm::plan(call.op, engine.topology, call.request());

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

void prepare(Engine& engine, Op op, GemmShape largest, DType dtype, const GemmOptions& options) {
  const Operation& description = operation(op);
  if (description.fusion == nullptr) refuse(description, "only a GEMM is prepared with a shape");
  const Call call(description, largest, dtype, options, engine.topology.world);
  bool needs_workspace = call.world > 1;
  for (const auto& [kernel, code] : call.kernels(engine.topology)) {
    engine.kernels.get(kernel, code);
    needs_workspace = needs_workspace || kernel.algorithm == Algorithm::fused;
  }
  if (!needs_workspace) return;
  const std::size_t of_pair =
      op == Op::all_gather_gemm ? call.gathered_bytes() : call.product_bytes();
  reserve(engine, call.op, std::max(of_pair, fused_scratch_bytes(call, false)), false);
}

}  // namespace jitccl::gemm
