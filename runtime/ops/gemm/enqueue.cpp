#include "runtime/ops/gemm/enqueue.hpp"

#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/plan.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/engine/barrier.hpp"
#include "runtime/multinode/multinode.hpp"
#include "runtime/ops/gemm/launch.hpp"

namespace jitccl::gemm {
namespace {

std::size_t padded_bytes(const Problem& call, std::size_t pitch) {
  return round_up(call.world * call.shard_rows() * pitch, kPackBytes);
}

/// The scratch memory of an unfused pair. A plain collective takes equal parts, so short shards
/// are padded there.
std::size_t pair_scratch_bytes(const Problem& call) {
  if (!call.op.gathers_input)
    return (call.is_uneven() ? 2 : 1) * padded_bytes(call, call.output_pitch());
  return call.options.gathered != nullptr && !call.is_uneven()
             ? 0
             : padded_bytes(call, call.input_pitch());
}

/// Gathered block scales lie behind the rest of the scratch memory.
std::size_t scale_scratch_bytes(const Problem& call) {
  return call.gathers_scales() ? padded_bytes(call, call.scale_pitch()) : 0;
}

/// The steps of one call within or across nodes.
class Sequence {
 public:
  Sequence(Engine& engine, const Problem& call, const Tensors& tensors, const Plan& plan,
           Stream stream)
      : engine_(engine),
        call_(call),
        tensors_(tensors),
        stream_(stream),
        kernel_(engine, call, tensors, plan,
                plan.method->algorithm != Algorithm::unfused || !call.op.reduces()) {
    kernel_.load();
  }

  void run_push() { kernel_.run_push(stream_); }

  void run_fused() {
    const Extent written =
        tensors_.of[call_.op.gathers_input ? Tensors::gathered : Tensors::output];
    // Peers could not find their places in outputs of different sizes.
    const bool is_alike =
        !call_.op.scatters_output && !(call_.op.peers_write_output && call_.is_uneven());
    RegisteredSlice shared;
    if (written.bytes != 0 && is_alike) {
      shared = engine_.buffers.find(written.data, written.bytes);
      if (!shared) {
        const auto traded =
            engine_.share_if_captured({written}, false, stream_, [] { return true; });
        if (traded) shared = traded->slices[0];
      }
    }
    const RegisteredSlice scratch = reserve(fused_scratch_bytes(call_, static_cast<bool>(shared)));
    kernel_.run_fused(shared, scratch, stream_);
  }

  void gather_then_multiply() {
    reserve(pair_scratch_bytes(call_));
    kernel_.read_from(
        gather(Tensors::input, Tensors::gathered, call_.dtype, call_.input_pitch(), 0));
    kernel_.run_plain(stream_, true);
  }

  void multiply_then_exchange() {
    reserve(pair_scratch_bytes(call_));
    std::byte* const product = engine_.scratch.data();
    const std::size_t pitch = call_.output_pitch();
    kernel_.write_to({product, call_.shape.m * pitch});
    kernel_.run_plain(stream_, true);

    void* const output = writable(Tensors::output);
    void* const padded = product + padded_bytes(call_, pitch);
    const std::size_t rows = call_.is_uneven() ? call_.world * call_.shard_rows() : call_.shape.m;
    jitccl::enqueue(engine_,
                    {implementation_of(call_.op.collective->id),
                     product,
                     call_.is_uneven() ? padded : output,
                     rows * call_.shape.n,
                     call_.output_dtype,
                     stream_,
                     {.epilogue = call_.op.reduces() ? call_.epilogue_of_sum() : Epilogue{}}});
    if (!call_.is_uneven()) return;
    const Kernel& barrier = barrier_kernel(engine_);
    if (const std::size_t own = call_.rows_of(engine_.rank()) * pitch; own != 0) {
      engine_.device->copy_rows({output, own, padded, call_.shard_rows() * pitch, own,
                                 tensors_.of[Tensors::output].bytes / own},
                                stream_);
    }
    engine_.sequencer.poison_if_failed(barrier, tensors_.outputs(engine_.topology.family, call_)[0],
                                       stream_, true);
  }

 private:
  [[nodiscard]] void* writable(Tensors::Role role) const {
    return const_cast<void*>(tensors_.of.at(role).data);
  }

  /// Finds scratch memory, and gathers the input's block scales behind it.
  RegisteredSlice reserve(std::size_t bytes) {
    const RegisteredSlice scratch =
        reserve_scratch(engine_, call_.op, bytes + scale_scratch_bytes(call_), stream_);
    if (call_.gathers_scales()) {
      kernel_.scale_by(gather(Tensors::input_scale, Tensors::gathered_scale, DType::f32,
                              call_.scale_pitch(), bytes));
    }
    return scratch;
  }

  /// Gathers all ranks' rows of `own` into `kept`, or else at `offset` of the scratch memory.
  Extent gather(Tensors::Role own, Tensors::Role kept, DType dtype, std::size_t pitch,
                std::size_t offset) {
    const std::size_t shard = call_.shard_rows() * pitch;
    const auto copy = [&](void* to, Extent from) {
      if (from.bytes != 0) engine_.device->copy(to, from.data, from.bytes, stream_);
    };
    const bool is_kept = tensors_.of.at(kept).bytes != 0;
    std::byte* const scratch = engine_.scratch.data() + offset;
    void* const all = is_kept && !call_.is_uneven() ? writable(kept) : scratch;
    const void* from = tensors_.of.at(own).data;
    if (call_.is_uneven()) {
      kernel_.follow(stream_);
      copy(scratch + engine_.rank() * shard, tensors_.of.at(own));
      from = scratch + engine_.rank() * shard;
    }
    jitccl::enqueue(engine_, {ops::kAllGather, from, all, shard / size_of(dtype), dtype, stream_});
    const Extent gathered{all, call_.shape.m * pitch};
    if (is_kept && call_.is_uneven()) copy(writable(kept), gathered);
    return gathered;
  }

  Engine& engine_;
  const Problem& call_;
  const Tensors& tensors_;
  Stream stream_;
  KernelLaunch kernel_;
};

/// Across nodes every operation is the unfused pair.
GemmOptions unfused(GemmOptions options) {
  if (options.algorithm == Algorithm::fused || options.algorithm == Algorithm::push ||
      options.algorithm == Algorithm::automatic) {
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
  const Algorithm algorithm = chosen.method->algorithm;
  if (algorithm == Algorithm::unfused && call.world == 1 && options.gathered == nullptr &&
      options.gathered_scale == nullptr) {
    KernelLaunch kernel(engine, call, tensors, chosen, true);
    kernel.load_alone();
    kernel.run_plain(stream, op.communicates());
    return;
  }
  Sequence steps(engine, call, tensors, chosen, stream);
  if (algorithm == Algorithm::fused) {
    steps.run_fused();
  } else if (algorithm == Algorithm::push) {
    steps.run_push();
  } else {
    op.gathers_input ? steps.gather_then_multiply() : steps.multiply_then_exchange();
  }
}

void enqueue_call(Engine& engine, const Call& call) {
  const auto& [op, weight, shape, options] = std::get<GemmArguments>(call.more);
  enqueue(engine, *op, call.input, weight, call.output, shape, call.dtype, options, call.stream);
}

u64 facts(const Call& call) {
  const auto& gemm = std::get<GemmArguments>(call.more);
  return fingerprint({static_cast<u64>(gemm.op->id), gemm_facts(gemm.shape, call.dtype),
                      u64{gemm.op->gathers_input && gemm.options.input_scale.is_blockwise},
                      gemm.options.shard_rows});
}

Outputs outputs(const Engine& engine, const Call& call) {
  const auto& [op, weight, shape, options] = std::get<GemmArguments>(call.more);
  const Problem problem(*op, shape, call.dtype, options, engine.world());
  const auto [output, gathered, scales] =
      Tensors(problem, engine.rank(), call.input, weight, call.output)
          .outputs(engine.topology.family, problem);
  return {output, gathered, scales};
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
      needs_workspace =
          needs_workspace || kernel.algorithm == Algorithm::fused || call.gathers_scales();
    }
  }
  if (!needs_workspace) return;
  // Any smaller number of rows may be one that the ranks cannot share evenly.
  const std::size_t most = op.gathers_input ? padded_bytes(call, call.input_pitch())
                                            : 2 * padded_bytes(call, call.output_pitch());
  reserve_scratch(engine, call.op, most + scale_scratch_bytes(call), std::nullopt);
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
