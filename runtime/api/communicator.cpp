#include <fmt/core.h>

#include "runtime/api/connect.hpp"
#include "runtime/api/deferred.hpp"
#include "runtime/engine/trace.hpp"
#include "runtime/multinode/multinode.hpp"

namespace jitccl {
namespace {

/// Whether this is a forked child's copy of a communicator.
bool is_inherited(const auto& engine, const auto& deferred) {
  return deferred ? !deferred->birthplace.is_here() : engine && engine->is_in_forked_child();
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
  Communicator old(std::exchange(engine_, std::move(other.engine_)));
  old.deferred_ = std::exchange(deferred_, std::move(other.deferred_));
  return *this;
}

Communicator::~Communicator() {
  if (!is_inherited(engine_, deferred_)) return;
  // All that a forked child could release is its parent's, so these references are never dropped.
  using Both = std::pair<std::shared_ptr<Engine>, std::shared_ptr<Deferred>>;
  alignas(Both) std::array<std::byte, sizeof(Both)> forgotten{};
  new (forgotten.data()) Both(std::move(engine_), std::move(deferred_));
}

Engine& Communicator::engine() const {
  if (engine_) return *engine_;
  if (deferred_) return deferred_->engine();
  throw Error(ErrorCode::invalid_argument, "the communicator has been moved from");
}

Engine& Communicator::engine(Stream stream) const {
  if (deferred_ && deferred_->ready == nullptr && device().capture_id(stream) != 0) {
    throw Error(
        ErrorCode::invalid_argument,
        "the first call of a communicator from split cannot be captured; call prepare first");
  }
  return engine();
}

Engine* Communicator::engine_if_set_up() const {
  return deferred_ ? deferred_->ready.load() : &engine();
}

Device& Communicator::device() const {
  const Engine* const own = engine_if_set_up();
  return own != nullptr ? *own->device : *deferred_->parents_device;
}

int Communicator::rank() const { return deferred_ ? deferred_->membership.rank : engine().rank(); }
int Communicator::world_size() const {
  return deferred_ ? deferred_->membership.world : engine().world();
}
int Communicator::node_size() const { return deferred_ ? world_size() : engine().group.world(); }
Transport Communicator::transport() const {
  return deferred_ ? deferred_->settings.transport : engine().workspace.transport;
}

Counters Communicator::counters() const {
  Engine* const it = engine_if_set_up();
  if (it == nullptr) return {};
  const Counters own = it->kernels.counters();
  const Counters more = it->multinode ? it->multinode->local().kernels.counters() : Counters{};
  return {own.compiles + more.compiles, own.cache_hits + more.cache_hits,
          own.damaged_entries + more.damaged_entries, own.failed_stores + more.failed_stores};
}

std::string Communicator::device_name() const {
  const DeviceInfo& info = device().info();
  return fmt::format("{} ({})", info.name, info.target.name());
}

Buffer Communicator::allocate(std::size_t bytes) {
  const auto call = engine().begin();
  return engine().buffers.allocate(bytes);
}

Buffer Communicator::register_buffer(void* data, std::size_t bytes) {
  const auto call = engine().begin();
  return engine().buffers.add(Memory(static_cast<std::byte*>(data), [](std::byte*) {}), bytes);
}

void Communicator::reclaim() {
  const auto call = engine().begin();
  engine().buffers.reclaim();
  engine().group.while_idle("unmap the buffers of graphs",
                            [&] { engine().graph_buffers.reclaim(); });
}

void Communicator::suspend() {
  if (Engine* const own = engine_if_set_up()) own->suspend();
}

void Communicator::resume() {
  if (Engine* const own = engine_if_set_up()) own->resume();
}

TraceSummary Communicator::write_trace(const std::string& path) {
  const auto call = engine().begin();
  return timeline::write_trace(engine(), path);
}

std::shared_ptr<void> Communicator::make_stream() {
  const std::shared_ptr<Queue> queue = device().make_queue();
  return {queue, queue->stream()};
}

void Communicator::copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes != 0) device().copy(to, from, bytes, stream);
}

void Communicator::synchronize(Stream stream) {
  if (!is_inherited(engine_, deferred_)) device().synchronize(stream);
  check();
}

void Communicator::check() { deferred_ ? deferred_->check() : engine().check(); }
void Communicator::abort() { deferred_ ? deferred_->abort() : engine().abort(); }

}  // namespace jitccl
