#include <fmt/core.h>

#include <atomic>

#include "runtime/device/backend.hpp"
#include "runtime/engine.hpp"
#include "runtime/ops/all_reduce.hpp"

namespace jitccl {
namespace {

Communicator create(const bootstrap::Membership& membership, const Options& options) {
  const Settings settings = settings_for(options);
  const auto open = [&] {
    const BackendChoice choice = choose_backend(settings.device, settings);
    return choice.backend->open({choice.family, options.device_index, membership.local_rank});
  };
  return Communicator(std::make_shared<Engine>(membership, settings, open));
}

}  // namespace

Communicator Communicator::from_env(const Options& options) {
  static std::atomic<unsigned> made = 0;
  bootstrap::Membership membership = bootstrap::from_launcher(environment_variable);
  membership.group += fmt::format("/{}", made++);
  return create(membership, options);
}

Communicator Communicator::from_all_gather(int rank, int world_size, const AllGather& all_gather,
                                           const Options& options) {
  return create(bootstrap::from_all_gather(rank, world_size, all_gather), options);
}

Communicator Communicator::join(std::string_view group, int rank, int world_size,
                                const Options& options) {
  return create({std::string(group), rank, world_size, rank}, options);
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

int Communicator::rank() const { return engine().group.rank(); }
int Communicator::world_size() const { return engine().group.world(); }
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
  return engine_->buffers.add(data, bytes);
}

void Communicator::reclaim() {
  const auto call = engine().begin();
  engine_->buffers.reclaim();
}

void Communicator::prepare(Op op, DType dtype, const ReduceOptions& options) {
  const auto call = engine().begin();
  const auto algorithms = options.algorithm == Algorithm::automatic
                              ? reachable_algorithms(operation(op), engine_->topology)
                              : std::vector{options.algorithm};
  for (const Algorithm algorithm : algorithms) {
    engine_->kernels.get({op, algorithm, dtype, options.reduce, world_size()});
  }
}

void Communicator::all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                              Stream stream, const ReduceOptions& options) {
  const auto call = engine().begin_collective();
  enqueue_all_reduce(*engine_, input, output, count, dtype, options, stream);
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

void Communicator::check() { const auto call = engine().begin(); }

}  // namespace jitccl
