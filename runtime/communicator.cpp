#include <fmt/core.h>

#include <bit>

#include "runtime/connect.hpp"
#include "runtime/custom/launch.hpp"
#include "runtime/engine.hpp"
#include "runtime/gemm/call.hpp"
#include "runtime/gemm/enqueue.hpp"
#include "runtime/gemm/operations.hpp"
#include "runtime/log.hpp"
#include "runtime/ops/arguments.hpp"
#include "runtime/ops/collectives.hpp"
#include "runtime/overlap/schedules.hpp"
#include "runtime/timeline/trace.hpp"

namespace jitccl {
namespace {

/// Who takes part in a call.
enum class Scope { own_rank, two_ranks, all_ranks };

/// What every operation has in common, apart from its buffers.
struct Submission {
  Stream stream;
  u64 facts = 0;  ///< What all ranks must agree on, beyond the sizes of their messages.
  Scope scope = Scope::all_ranks;
};

/// Enqueues a call. If the communicator has failed, the call throws, and what `outputs()` lists is
/// poisoned as a kernel would have done it, for a caller that goes on regardless.
template <class Outputs, class Enqueue>
void submit(Engine& engine, const Submission& call, const Outputs& outputs,
            const Enqueue& enqueue) {
  try {
    const auto lock = call.scope == Scope::all_ranks   ? engine.begin_collective(call.facts)
                      : call.scope == Scope::two_ranks ? engine.begin()
                                                       : engine.begin_local();
    enqueue();
  } catch (const std::exception&) {  // A callback may pass the failure on as its own kind.
    if (engine.group.failure() == nullptr || !engine.birthplace.is_here()) throw;
    engine.watchdog.stop_kernels();
    const auto lock = engine.lock();
    attempt([&] {
      for (const Poison& output : outputs()) engine.sequencer.poison(output, call.stream);
    });
    if (call.scope == Scope::all_ranks)
      attempt([&] { engine.route->pass_on_failure(call.stream); });
    throw;
  }
}

/// How the output of a call is larger or smaller than its input.
struct Resizing {
  int dim = 0;
  int times = 1;
  int over = 1;
};

/// The one output of a call. It throws for a shape that the call refuses, and which therefore says
/// nothing of the output's size.
auto output_of(const Engine& engine, const Operation& op, void* data, const Shape& shape,
               const DType& dtype, Resizing by = {}) {
  return [&, data, by] {
    const std::size_t bytes = part_of(op, shape, by.dim, by.over, dtype).total() * by.times;
    return std::array{poison_of(engine.topology.family, data, bytes, dtype)};
  };
}

u64 facts_of(const Shape& shape, int dim) {
  u64 facts = fingerprint({static_cast<u64>(dim < 0 ? dim + std::ssize(shape.extents()) : dim)});
  for (const std::size_t extent : shape.extents()) facts = fingerprint({facts, extent});
  return facts;
}

u64 facts_of(GemmShape shape, DType dtype) {
  return fingerprint({shape.m, shape.n, shape.k, static_cast<u64>(dtype)});
}

void submit_gemm(Engine& engine, Op op, const void* input, const void* weight, void* output,
                 GemmShape shape, DType dtype, Stream stream, const GemmOptions& options) {
  const auto outputs = [&] {
    const gemm::Call call(operation(op), shape, dtype, options, engine.route->world());
    return gemm::Tensors(call, engine.route->rank(), input, weight, output)
        .outputs(engine.topology.family, call);
  };
  const u64 facts = fingerprint({static_cast<u64>(op), facts_of(shape, dtype)});
  submit(engine, {stream, facts, op == Op::gemm ? Scope::own_rank : Scope::all_ranks}, outputs,
         [&] { gemm::enqueue(engine, op, input, weight, output, shape, dtype, options, stream); });
}

}  // namespace

Communicator Communicator::from_env(const Options& options) { return connect_from_env({options}); }

Communicator Communicator::from_all_gather(int rank, int world_size, const AllGather& all_gather,
                                           const Options& options) {
  return connect_from_all_gather(rank, world_size, all_gather, {options});
}

Communicator Communicator::join(std::string_view group, int rank, int world_size,
                                const Options& options) {
  return connect_to_group(group, rank, world_size, {options});
}

std::string Communicator::unique_group() { return bootstrap::unique_group(); }

Communicator::Communicator(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
Communicator::Communicator(Communicator&&) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  const Communicator old(std::exchange(engine_, std::move(other.engine_)));
  return *this;
}

Communicator::~Communicator() {
  if (!engine_ || engine_->birthplace.is_here()) return;
  // All that a forked child could release is its parent's, so this reference is never dropped.
  alignas(std::shared_ptr<Engine>) std::array<std::byte, sizeof engine_> forgotten{};
  new (forgotten.data()) std::shared_ptr<Engine>(std::move(engine_));
}

Engine& Communicator::engine() const {
  if (!engine_) throw Error(ErrorCode::invalid_argument, "the communicator has been moved from");
  return *engine_;
}

int Communicator::rank() const { return engine().route->rank(); }
int Communicator::world_size() const { return engine().route->world(); }
int Communicator::node_size() const { return engine().group.world(); }
Transport Communicator::transport() const { return engine().workspace.transport; }
Counters Communicator::counters() const { return engine().route->counters(); }

std::string Communicator::device_name() const {
  const DeviceInfo& info = engine().device->info();
  return fmt::format("{} ({})", info.name, info.target.name());
}

Buffer Communicator::allocate(std::size_t bytes) {
  const auto call = engine().begin();
  return engine_->buffers.allocate(bytes);
}

Buffer Communicator::register_buffer(void* data, std::size_t bytes) {
  const auto call = engine().begin();
  return engine_->buffers.add(Memory(static_cast<std::byte*>(data), [](std::byte*) {}), bytes);
}

void Communicator::reclaim() {
  const auto call = engine().begin();
  engine_->buffers.reclaim();
}

void Communicator::prepare(Op op, DType dtype, const ReduceOptions& options) {
  const auto call = engine().begin();
  if (operation(op).fusion == nullptr) {
    engine_->route->prepare(op, dtype, options);
  } else {
    gemm::prepare(*engine_, op, gemm::kEmptyShape, dtype,
                  {.epilogue = options.epilogue, .algorithm = options.algorithm});
  }
}

void Communicator::prepare(const CustomKernel& kernel, DType dtype) {
  const auto call = engine().begin();
  custom::prepare_kernel(*engine_, kernel, dtype);
}

void Communicator::prepare(Op op, GemmShape largest, DType dtype, const GemmOptions& options) {
  const auto call = engine().begin();
  gemm::prepare(*engine_, op, largest, dtype, options);
}

void Communicator::all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                              Stream stream, const ReduceOptions& options) {
  submit(engine(), {stream}, output_of(engine(), kAllReduce, output, count, dtype),
         [&] { engine_->route->all_reduce(input, output, count, dtype, options, stream); });
}

void Communicator::all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens,
                                      std::size_t hidden, DType dtype, Stream stream,
                                      const RmsNorm& norm) {
  const u64 facts = fingerprint(
      {std::bit_cast<u32>(norm.epsilon), u64{norm.one_plus_weight}, u64{norm.residual != nullptr}});
  submit(
      engine(), {stream, facts},
      [&] { return norm_outputs(engine_->topology.family, output, tokens, hidden, dtype, norm); },
      [&] {
        engine_->route->all_reduce_rmsnorm(input, output, tokens, hidden, dtype, norm, stream);
      });
}

void Communicator::all_gather(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  submit(engine(), {stream, facts_of(shape, options.dim)},
         output_of(engine(), kAllGather, output, shape, dtype, {options.dim, world_size()}), [&] {
           engine_->route->exchange(kAllGather, input, output, shape, dtype, options, stream);
         });
}

void Communicator::reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                                  Stream stream, const ReduceOptions& options) {
  submit(engine(), {stream, facts_of(shape, options.dim)},
         output_of(engine(), kReduceScatter, output, shape, dtype, {options.dim, 1, world_size()}),
         [&] { engine_->route->reduce_scatter(input, output, shape, dtype, options, stream); });
}

void Communicator::all_to_all(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  submit(engine(), {stream, facts_of(shape, options.dim)},
         output_of(engine(), kAllToAll, output, shape, dtype), [&] {
           engine_->route->exchange(kAllToAll, input, output, shape, dtype, options, stream);
         });
}

void Communicator::broadcast(const void* input, void* output, std::size_t count, DType dtype,
                             int root, Stream stream, const MoveOptions& options) {
  submit(engine(), {stream}, output_of(engine(), kBroadcast, output, count, dtype),
         [&] { engine_->route->broadcast(input, output, count, dtype, root, options, stream); });
}

void Communicator::barrier(Stream stream) {
  submit(
      engine(), {stream}, [] { return std::array<Poison, 0>{}; },
      [&] { engine_->route->barrier(stream); });
}

void Communicator::launch(const CustomKernel& kernel, DType dtype, Stream stream,
                          const LaunchOptions& options) {
  submit(
      engine(), {stream},
      [&] { return custom::outputs_of(engine_->topology.family, kernel, dtype); },
      [&] { custom::enqueue_kernel(*engine_, kernel, dtype, options, stream); });
}

void Communicator::gemm(const void* input, const void* weight, void* output, GemmShape shape,
                        DType dtype, Stream stream, const GemmOptions& options) {
  submit_gemm(engine(), Op::gemm, input, weight, output, shape, dtype, stream, options);
}

void Communicator::all_gather_gemm(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  submit_gemm(engine(), Op::all_gather_gemm, input, weight, output, shape, dtype, stream, options);
}

void Communicator::gemm_reduce_scatter(const void* input, const void* weight, void* output,
                                       GemmShape shape, DType dtype, Stream stream,
                                       const GemmOptions& options) {
  submit_gemm(engine(), Op::gemm_reduce_scatter, input, weight, output, shape, dtype, stream,
              options);
}

void Communicator::gemm_all_to_all(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  submit_gemm(engine(), Op::gemm_all_to_all, input, weight, output, shape, dtype, stream, options);
}

void Communicator::gemm_all_reduce(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  submit_gemm(engine(), Op::gemm_all_reduce, input, weight, output, shape, dtype, stream, options);
}

void Communicator::overlap_all_gather(const void* input, void* output, const Shape& shape,
                                      DType dtype, Stream stream, const ChunkWork& work,
                                      const OverlapOptions& options) {
  const auto collective = [&](Stream side) {
    engine_->route->exchange(kAllGather, input, output, shape, dtype, {}, side);
  };
  submit(engine(), {stream, facts_of(shape, 0)},
         output_of(engine(), kAllGather, output, shape, dtype, {.times = world_size()}), [&] {
           schedules::beside(*engine_, kAllGather, work, options, stream, std::cref(collective));
         });
}

void Communicator::overlap_reduce_scatter(const void* input, void* output, const Shape& shape,
                                          DType dtype, Stream stream, const ChunkWork& work,
                                          const OverlapOptions& options) {
  const auto collective = [&](Stream side) {
    engine_->route->reduce_scatter(input, output, shape, dtype, {}, side);
  };
  submit(engine(), {stream, facts_of(shape, 0)},
         output_of(engine(), kReduceScatter, output, shape, dtype, {.over = world_size()}), [&] {
           schedules::beside(*engine_, kReduceScatter, work, options, stream,
                             std::cref(collective));
         });
}

void Communicator::overlap_all_gather_gemm(const void* input, void* gathered, GemmShape shape,
                                           DType dtype, Stream stream, const ChunkWork& gemm) {
  // Only the caller's own GEMM knows of n, and likewise of k in the next call.
  submit(engine(), {stream, facts_of({shape.m, 0, shape.k}, dtype)},
         output_of(engine(), kAllGatherGemm, gathered, {shape.m, shape.k}, dtype), [&] {
           schedules::all_gather_gemm(*engine_, input, gathered, shape, dtype, gemm, stream);
         });
}

void Communicator::overlap_gemm_reduce_scatter(void* output, GemmShape shape, DType dtype,
                                               Stream stream, const ChunkWork& gemm,
                                               const OverlapOptions& options) {
  submit(engine(), {stream, facts_of({shape.m, shape.n, 0}, dtype)},
         output_of(engine(), kGemmReduceScatter, output, {shape.m, shape.n}, dtype,
                   {.over = world_size()}),
         [&] {
           schedules::gemm_reduce_scatter(*engine_, output, shape, dtype, gemm, options, stream);
         });
}

void Communicator::send(const void* input, std::size_t count, DType dtype, int to, Stream stream,
                        const MoveOptions& options) {
  // The output is never written without a rank to receive from; it only names the place.
  send_recv(input, to, const_cast<void*>(input), kNoRank, count, dtype, stream, options);
}

void Communicator::recv(void* output, std::size_t count, DType dtype, int from, Stream stream,
                        const MoveOptions& options) {
  send_recv(nullptr, kNoRank, output, from, count, dtype, stream, options);
}

void Communicator::send_recv(const void* input, int to, void* output, int from, std::size_t count,
                             DType dtype, Stream stream, const MoveOptions& options) {
  submit(engine(), {.stream = stream, .scope = Scope::two_ranks},
         output_of(engine(), kSendRecv, from != kNoRank ? output : nullptr, count, dtype), [&] {
           engine_->route->send_recv(input, to, output, from, count, dtype, options, stream);
         });
}

TraceSummary Communicator::write_trace(const std::string& path) {
  const auto call = engine().begin();
  return timeline::write_trace(*engine_, path);
}

std::shared_ptr<void> Communicator::make_stream() {
  const std::shared_ptr<Queue> queue = engine().device->make_queue();
  return {queue, queue->stream()};
}

void Communicator::copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes != 0) engine().device->copy(to, from, bytes, stream);
}

void Communicator::synchronize(Stream stream) {
  if (engine().birthplace.is_here()) engine_->device->synchronize(stream);
  check();
}

void Communicator::check() { engine().check(); }
void Communicator::abort() { engine().abort(); }

}  // namespace jitccl
