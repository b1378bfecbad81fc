#include <fmt/core.h>

#include "runtime/api/connect.hpp"
#include "runtime/engine/trace.hpp"
#include "runtime/multinode/multinode.hpp"

namespace jitccl {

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
  if (!engine_ || !engine_->is_in_forked_child()) return;
  // All that a forked child could release is its parent's, so this reference is never dropped.
  alignas(std::shared_ptr<Engine>) std::array<std::byte, sizeof engine_> forgotten{};
  new (forgotten.data()) std::shared_ptr<Engine>(std::move(engine_));
}

Engine& Communicator::engine() const {
  if (!engine_) throw Error(ErrorCode::invalid_argument, "the communicator has been moved from");
  return *engine_;
}

int Communicator::rank() const { return engine().rank(); }
int Communicator::world_size() const { return engine().world(); }
int Communicator::node_size() const { return engine().group.world(); }
Transport Communicator::transport() const { return engine().workspace.transport; }

Counters Communicator::counters() const {
  const Counters own = engine().kernels.counters();
  const Counters more =
      engine_->multinode ? engine_->multinode->local().kernels.counters() : Counters{};
  return {own.compiles + more.compiles, own.cache_hits + more.cache_hits,
          own.damaged_entries + more.damaged_entries, own.failed_stores + more.failed_stores};
}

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
  if (!engine().is_in_forked_child()) engine_->device->synchronize(stream);
  check();
}

void Communicator::check() { engine().check(); }
void Communicator::abort() { engine().abort(); }

}  // namespace jitccl
