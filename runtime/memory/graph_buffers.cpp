#include "runtime/memory/graph_buffers.hpp"

#include <fmt/core.h>

#include <condition_variable>
#include <set>

#include "runtime/base/log.hpp"
#include "runtime/base/this_process.hpp"

namespace jitccl {
namespace {

/// How long a rank waits for its peers to capture the same call. One thread may be capturing for
/// all ranks in turn, so this must end.
constexpr std::chrono::seconds kPatience{5};
/// Each takes a file descriptor of every peer. With PyTorch's 20 MiB, a buffer may have 620 MiB.
constexpr std::size_t kMostAllocations = 32;
/// No registered buffer has it. The ranks' fingerprints need no more, as they have compared offers.
constexpr std::uint64_t kBufferId = ~std::uint64_t{0};

[[noreturn]] void refuse(const char* reason) { throw Error(ErrorCode::unsupported, reason); }

/// A buffer, and the allocations in which it lies.
struct Place {
  [[nodiscard]] std::span<const AllocationRange> parts() const { return {all.data(), count}; }
  [[nodiscard]] std::vector<std::uint64_t> ids() const {
    std::vector<std::uint64_t> found;
    for (const AllocationRange& part : parts()) found.push_back(part.id);
    return found;
  }
  /// The buffer in a mapping of its allocations.
  [[nodiscard]] Memory within(const Memory& whole) const {
    return {whole, whole.get() + (data - all[0].base)};
  }

  std::byte* data;
  std::size_t bytes;
  std::size_t count;
  std::array<AllocationRange, kMostAllocations> all;
};

}  // namespace

struct GraphBuffers::Offer {
  std::uint64_t process;
  std::array<char, 16> gpu;
  bool is_in_place;
  std::array<Place, 2> places;
};

/// What the graph of one capture uses.
struct GraphBuffers::Lease {
  std::set<Memory> mappings;
  std::map<std::uint64_t, const std::byte*> own;  ///< This rank's allocations, by id.
  bool has_ipc = false;
};

/// Graphs end on any thread, and after the communicator has.
struct GraphBuffers::Leases {
  std::mutex mutex;
  std::condition_variable_any changed;
  std::list<Lease> used;
  std::list<Lease> unused;
  bool is_closed = false;
};

GraphBuffers::GraphBuffers(Sharing sharing)
    : sharing_(std::move(sharing)), group_(sharing_.group), leases_(std::make_shared<Leases>()) {}

GraphBuffers::~GraphBuffers() { clear(); }

std::optional<GraphBuffers::Shared> GraphBuffers::share(const Buffers& buffers, bool is_in_place,
                                                        Stream stream, std::uint64_t capture,
                                                        std::uint64_t position) {
  const Deadline deadline(std::min<bootstrap::Group::Timeout>(kPatience, group_.timeout()));
  const auto gives_up = [&] {
    return capture == missed_capture_ || deadline.passed() || deadline.is_interrupted() ||
           group_.failure() != nullptr || group_.gone() != 0;
  };
  try {
    if (!group_.board().try_to_meet(position, gives_up)) {
      missed_capture_ = capture;
      refuse("the ranks did not capture the call within 5 s of each other");
    }
    return trade(buffers, is_in_place, stream, capture);
  } catch (const Error& error) {
    regions_ = {};
    group_.check();
    log(std::exchange(has_warned_, true) ? LogLevel::info : LogLevel::warning,
        fmt::format("a captured call copies its buffers, which is slower: {}", error.what()));
    return {};
  }
}

GraphBuffers::Shared GraphBuffers::trade(const Buffers& buffers, bool is_in_place, Stream stream,
                                         std::uint64_t capture) {
  std::shared_ptr<void> relaxed;
  Offer own{};
  auto messages = group_.gather("share a captured call's buffers", [&] {
    relaxed = sharing_.device->ignore_captures();
    if (capture != capture_) start_lease(stream, capture);
    own = offer_of(buffers, is_in_place);
    return bootstrap::encode(own);
  });
  std::vector<Offer> offers(messages.size());
  std::ranges::transform(messages, offers.begin(), bootstrap::decode<Offer>);

  messages = group_.gather("find a captured call's buffers",
                           [&] { return bootstrap::encode(find_peers(offers)); });
  const bool has_all = std::ranges::all_of(messages, bootstrap::decode<bool>);
  Shared shared{.is_in_place = std::ranges::any_of(offers, &Offer::is_in_place)};
  for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    if (buffers.at(buffer).bytes == 0) continue;
    if (!has_all) map_peers(offers, buffer);
    shared.slices.at(buffer) = {&regions_.at(buffer), kBufferId};
    for (const AllocationRange& part : own.places.at(buffer).parts()) {
      lease_->own[part.id] = part.base;
    }
    // The lease alone keeps the mappings.
    for (Memory& memory : regions_.at(buffer).on) memory = Memory(Memory(), memory.get());
  }
  return shared;
}

void GraphBuffers::start_lease(Stream stream, std::uint64_t capture) {
  reclaim();
  std::unique_lock lock(leases_->mutex);
  const auto lease = leases_->used.emplace(leases_->used.end());
  lock.unlock();
  const auto end = [leases = leases_, lease](void*) {
    const std::scoped_lock ending(leases->mutex);
    if (leases->is_closed) return;
    leases->unused.splice(leases->unused.end(), leases->used, lease);
    leases->changed.notify_one();
  };
  sharing_.device->keep_with_graph(stream, std::shared_ptr<void>(nullptr, end));
  lease_ = &*lease;
  capture_ = capture;
}

GraphBuffers::Offer GraphBuffers::offer_of(const Buffers& buffers, bool is_in_place) const {
  Offer offer{process_token(), sharing_.device->info().uuid, is_in_place};
  for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    Place& place = offer.places.at(buffer);
    place.data = static_cast<std::byte*>(const_cast<void*>(buffers.at(buffer).data));
    place.bytes = buffers.at(buffer).bytes;
    if (place.bytes != 0 && reinterpret_cast<std::uintptr_t>(place.data) % kPackBytes != 0) {
      refuse("a buffer is not aligned to 16 bytes");
    }
    for (const std::byte* next = place.data; next < place.data + place.bytes;) {
      if (place.count == kMostAllocations) refuse("a buffer lies in too many allocations");
      const AllocationRange& part = place.all.at(place.count++) =
          sharing_.device->allocation_of(next);
      if (place.count > 1 && (!part.is_expandable || part.base != next)) {
        refuse("a buffer does not lie within one allocation");
      }
      next = part.base + part.bytes;
    }
  }
  return offer;
}

bool GraphBuffers::find_peers(std::span<const Offer> offers) {
  const Offer& own = offers[group_.rank()];
  bool has_all = true;
  regions_ = {};
  for (int peer = 0; peer < group_.world(); ++peer) {
    for (std::size_t buffer = 0; buffer < regions_.size(); ++buffer) {
      const Place& place = offers[peer].places.at(buffer);
      if (place.bytes != own.places.at(buffer).bytes) refuse("the ranks' buffers differ");
      if (place.bytes == 0) continue;
      Memory& memory = regions_.at(buffer).on.at(peer);
      const bool is_near = offers[peer].process == own.process;
      const bool is_vmm = place.all[0].transport == Transport::vmm;
      // With Transport::ipc, the GPUs of a process have peer access already.
      if (is_near &&
          (offers[peer].gpu == own.gpu || (!is_vmm && sharing_.transport == Transport::ipc))) {
        memory = Memory(Memory(), place.data);
        continue;
      }
      if (is_near && !is_vmm) refuse("threads on separate GPUs need JITCCL_TRANSPORT=ipc");
      // An engine's sleep mode gives such memory new pages, and then replays its old graphs.
      if (is_vmm && !place.all[0].is_expandable) {
        refuse("VMM memory is shared only if it is in an expandable segment, or registered");
      }
      const auto found = mappings_.find({peer, place.ids()});
      const Memory whole = found != mappings_.end() ? found->second.lock() : nullptr;
      has_all = has_all && whole;
      if (!whole) continue;
      lease_->mappings.insert(whole);
      lease_->has_ipc |= !is_vmm;
      memory = place.within(whole);
    }
  }
  return has_all;
}

void GraphBuffers::map_peers(std::span<const Offer> offers, std::size_t buffer) {
  Device& device = *sharing_.device;
  const auto place_of = [&](int rank) -> const Place& { return offers[rank].places.at(buffer); };
  std::array<std::vector<ExportedMemory>, kMaxRanks> exported;
  std::size_t most = 0;
  for (int rank = 0; rank < group_.world(); ++rank) most = std::max(most, place_of(rank).count);
  // A message holds one file descriptor.
  for (std::size_t part = 0; part < most; ++part) {
    auto messages = group_.gather("export a captured call's buffers", [&] {
      const auto own = place_of(group_.rank()).parts();
      if (part >= own.size()) return bootstrap::Message{};
      ExportedMemory memory = device.export_memory(own[part].base, own[part].bytes);
      return bootstrap::encode(memory.handle, std::move(memory.fd));
    });
    for (int peer = 0; peer < group_.world(); ++peer) {
      if (messages[peer].bytes.empty()) continue;
      exported.at(peer).push_back(
          {bootstrap::decode<MemoryHandle>(messages[peer]), std::move(messages[peer].fd)});
    }
  }
  group_.together("map a captured call's buffers", [&] {
    for (int peer = 0; peer < group_.world(); ++peer) {
      Memory& memory = regions_.at(buffer).on.at(peer);
      if (memory != nullptr) continue;
      std::weak_ptr<std::byte>& known = mappings_[{peer, place_of(peer).ids()}];
      const auto& parts = exported.at(peer);
      const bool is_ipc = parts[0].handle.transport == Transport::ipc;
      Memory whole = known.lock();
      if (!whole) {
        known = whole = is_ipc ? device.import_memory(parts[0].handle, parts[0].fd.get())
                               : device.import_side_by_side(parts);
      }
      lease_->mappings.insert(whole);
      lease_->has_ipc |= is_ipc;
      memory = place_of(peer).within(whole);
    }
    if (unmapper_.joinable()) return;
    unmapper_ = std::jthread([this](const std::stop_token& stop) { unmap_when_free(stop); });
  });
}

/// Once the program has freed one of its own allocations, its peers are freeing theirs, and it has
/// shown that it can wait for the device at this point.
void GraphBuffers::unmap_when_free(const std::stop_token& stop) {
  Device& device = *sharing_.device;
  std::shared_ptr<void> relaxed;
  attempt([&] { relaxed = device.ignore_captures(); });
  const auto is_freed = [&](const auto& allocation) {
    bool is_there = false;
    attempt([&] { is_there = device.allocation_of(allocation.second).id == allocation.first; });
    return !is_there;
  };
  std::unique_lock lock(leases_->mutex);
  while (leases_->changed.wait(lock, stop, [&] { return !leases_->unused.empty(); }) &&
         !stop.stop_requested()) {
    // The driver's thread that ends graphs takes the lock, so no call of the driver may hold it.
    lock.unlock();
    {
      const std::scoped_lock unmapping(unmapping_);
      lock.lock();
      std::list<Lease> taken = std::exchange(leases_->unused, {});
      lock.unlock();
      taken.remove_if([&](const Lease& lease) {
        return !lease.has_ipc || std::ranges::any_of(lease.own, is_freed);
      });
      lock.lock();
      leases_->unused.splice(leases_->unused.begin(), taken);
    }
    leases_->changed.wait_for(lock, stop, kPollInterval, [] { return false; });
  }
}

void GraphBuffers::reclaim() {
  const std::scoped_lock unmapping(unmapping_);
  std::unique_lock lock(leases_->mutex);
  std::list<Lease> unused = std::exchange(leases_->unused, {});
  lock.unlock();
  unused.clear();
  std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
}

void GraphBuffers::clear() {
  unmapper_ = {};
  std::unique_lock lock(leases_->mutex);
  leases_->is_closed = true;
  leases_->unused.splice(leases_->unused.end(), leases_->used);
  lock.unlock();
  regions_ = {};
  reclaim();
}

}  // namespace jitccl
