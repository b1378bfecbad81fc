#include <fmt/core.h>

#include <atomic>

#include "runtime/cluster/assembly.hpp"
#include "runtime/custom/launch.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/engine.hpp"
#include "runtime/gemm/enqueue.hpp"
#include "runtime/gemm/operations.hpp"
#include "runtime/ops/collectives.hpp"
#include "runtime/overlap/schedules.hpp"
#include "runtime/timeline/trace.hpp"

namespace jitccl {
namespace {

/// `who` is a Membership, or a rank, a world size and an all-gather.
template <class... Who>
Communicator create(const Options& options, const Who&... who) {
  const Settings settings = settings_for(options);
  const auto open = [&](int local_rank) {
    const BackendChoice choice = choose_backend(settings.device, settings);
    return choice.backend->open({choice.family, options.device_index, local_rank});
  };
  return EngineAccess::wrap(cluster::assemble(who..., settings, {open}));
}

}  // namespace

Communicator Communicator::from_env(const Options& options) {
  static std::atomic<unsigned> made = 0;
  bootstrap::Membership membership = bootstrap::from_launcher(environment_variable);
  membership.group += fmt::format("/{}", made++);
  return create(options, membership);
}

Communicator Communicator::from_all_gather(int rank, int world_size, const AllGather& all_gather,
                                           const Options& options) {
  return create(options, rank, world_size, all_gather);
}

Communicator Communicator::join(std::string_view group, int rank, int world_size,
                                const Options& options) {
  return create(options, bootstrap::Membership{std::string(group), rank, world_size, rank});
}

std::string Communicator::unique_group() { return bootstrap::unique_group(); }

Communicator::Communicator(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;
Communicator::~Communicator() = default;

Engine& Communicator::engine() const {
  if (!engine_) throw Error(ErrorCode::invalid_argument, "the communicator has been moved from");
  return *engine_;
}

int Communicator::rank() const { return engine().route->rank(); }
int Communicator::world_size() const { return engine().route->world(); }
int Communicator::node_size() const { return engine().group.world(); }
Transport Communicator::transport() const { return engine().workspace.transport; }
Counters Communicator::counters() const { return engine().counters(); }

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
  const auto call = engine().begin_collective();
  engine_->route->all_reduce(input, output, count, dtype, options, stream);
}

void Communicator::all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens,
                                      std::size_t hidden, DType dtype, Stream stream,
                                      const RmsNorm& norm) {
  const auto call = engine().begin_collective();
  engine_->route->all_reduce_rmsnorm(input, output, tokens, hidden, dtype, norm, stream);
}

void Communicator::all_gather(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  const auto call = engine().begin_collective();
  engine_->route->exchange(kAllGather, input, output, shape, dtype, options, stream);
}

void Communicator::reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                                  Stream stream, const ReduceOptions& options) {
  const auto call = engine().begin_collective();
  engine_->route->reduce_scatter(input, output, shape, dtype, options, stream);
}

void Communicator::all_to_all(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const MoveOptions& options) {
  const auto call = engine().begin_collective();
  engine_->route->exchange(kAllToAll, input, output, shape, dtype, options, stream);
}

void Communicator::broadcast(const void* input, void* output, std::size_t count, DType dtype,
                             int root, Stream stream, const MoveOptions& options) {
  const auto call = engine().begin_collective();
  engine_->route->broadcast(input, output, count, dtype, root, options, stream);
}

void Communicator::barrier(Stream stream) {
  const auto call = engine().begin_collective();
  engine_->route->barrier(stream);
}

void Communicator::launch(const CustomKernel& kernel, DType dtype, Stream stream,
                          const LaunchOptions& options) {
  const auto call = engine().begin_collective();
  custom::enqueue_kernel(*engine_, kernel, dtype, options, stream);
}

void Communicator::gemm(const void* input, const void* weight, void* output, GemmShape shape,
                        DType dtype, Stream stream, const GemmOptions& options) {
  const auto call = engine().begin_local();
  gemm::enqueue(*engine_, Op::gemm, input, weight, output, shape, dtype, options, stream);
}

void Communicator::all_gather_gemm(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  const auto call = engine().begin_collective();
  gemm::enqueue(*engine_, Op::all_gather_gemm, input, weight, output, shape, dtype, options,
                stream);
}

void Communicator::gemm_reduce_scatter(const void* input, const void* weight, void* output,
                                       GemmShape shape, DType dtype, Stream stream,
                                       const GemmOptions& options) {
  const auto call = engine().begin_collective();
  gemm::enqueue(*engine_, Op::gemm_reduce_scatter, input, weight, output, shape, dtype, options,
                stream);
}

void Communicator::gemm_all_to_all(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  const auto call = engine().begin_collective();
  gemm::enqueue(*engine_, Op::gemm_all_to_all, input, weight, output, shape, dtype, options,
                stream);
}

void Communicator::gemm_all_reduce(const void* input, const void* weight, void* output,
                                   GemmShape shape, DType dtype, Stream stream,
                                   const GemmOptions& options) {
  const auto call = engine().begin_collective();
  gemm::enqueue(*engine_, Op::gemm_all_reduce, input, weight, output, shape, dtype, options,
                stream);
}

void Communicator::overlap_all_gather(const void* input, void* output, const Shape& shape,
                                      DType dtype, Stream stream, const ChunkWork& work,
                                      const OverlapOptions& options) {
  const auto call = engine().begin_collective();
  const auto collective = [&](Stream side) {
    engine_->route->exchange(kAllGather, input, output, shape, dtype, {}, side);
  };
  schedules::beside(*engine_, kAllGather, work, options, stream, std::cref(collective));
}

void Communicator::overlap_reduce_scatter(const void* input, void* output, const Shape& shape,
                                          DType dtype, Stream stream, const ChunkWork& work,
                                          const OverlapOptions& options) {
  const auto call = engine().begin_collective();
  const auto collective = [&](Stream side) {
    engine_->route->reduce_scatter(input, output, shape, dtype, {}, side);
  };
  schedules::beside(*engine_, kReduceScatter, work, options, stream, std::cref(collective));
}

void Communicator::overlap_all_gather_gemm(const void* input, void* gathered, GemmShape shape,
                                           DType dtype, Stream stream, const ChunkWork& gemm) {
  const auto call = engine().begin_collective();
  schedules::all_gather_gemm(*engine_, input, gathered, shape, dtype, gemm, stream);
}

void Communicator::overlap_gemm_reduce_scatter(void* output, GemmShape shape, DType dtype,
                                               Stream stream, const ChunkWork& gemm,
                                               const OverlapOptions& options) {
  const auto call = engine().begin_collective();
  schedules::gemm_reduce_scatter(*engine_, output, shape, dtype, gemm, options, stream);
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
  const auto call = engine().begin();
  engine_->route->send_recv(input, to, output, from, count, dtype, options, stream);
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
  engine().device->synchronize(stream);
  check();
}

void Communicator::check() { const auto call = engine().begin_local(); }

}  // namespace jitccl
