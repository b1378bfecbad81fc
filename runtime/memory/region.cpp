#include "runtime/memory/region.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <random>

namespace jitccl {
namespace {

/// An IPC handle cannot be opened in the process that made it, so ranks that are threads find each
/// other's memory here. They share its ownership, which keeps a late rank's stores harmless.
class Noticeboard {
 public:
  struct Notice {
    Memory memory;
    std::shared_ptr<Device> device;
  };

  /// Shows a notice for as long as the result is kept.
  std::shared_ptr<Notice> post(std::uint64_t ticket, Notice notice) {
    auto posted = std::make_shared<Notice>(std::move(notice));
    const std::scoped_lock lock(mutex_);
    std::erase_if(notices_, [](const auto& entry) { return entry.second.expired(); });
    notices_[ticket] = posted;
    return posted;
  }

  std::shared_ptr<Notice> find(std::uint64_t ticket) {
    const std::scoped_lock lock(mutex_);
    const auto found = notices_.find(ticket);
    return found == notices_.end() ? nullptr : found->second.lock();
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<Notice>> notices_;
};

Noticeboard& noticeboard() {
  static Noticeboard board;
  return board;
}

struct Offer {
  MemoryHandle handle;
  std::uint64_t ticket;  ///< Random, so it is on no other process's noticeboard.
  std::uint64_t bytes;
  std::uint64_t misalignment;
  std::optional<SymmetricHeap::Address> in_heap;  ///< In place of the handle.
};

}  // namespace

Window Region::window(std::size_t offset, std::size_t bank_bytes) const {
  Window result{.base = {}, .bank_packs = static_cast<u32>(bank_bytes / kPackBytes)};
  for (int rank = 0; rank < kMaxRanks && on[rank]; ++rank) {
    result.base[rank] = reinterpret_cast<Pack*>(on[rank].get() + offset);
  }
  return result;
}

void Region::unmap_peers(int own_rank) {
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (rank != own_rank) on[rank].reset();
  }
}

Region Sharing::allocate(std::string_view step, std::size_t bytes, MemoryUse use,
                         const std::function<void(std::byte*)>& prepare) const {
  const std::size_t room = std::max<std::size_t>(bytes, 1);
  Memory memory = heap != nullptr ? heap->allocate(room) : nullptr;
  return share(step, bytes, [&] {
    if (!memory) memory = device->allocate(room, transport, use);
    if (prepare) prepare(memory.get());
    return memory;
  });
}

Region Sharing::share(std::string_view step, std::size_t bytes,
                      const std::function<Memory()>& provide) const {
  Region region{.bytes = bytes};
  std::shared_ptr<Noticeboard::Notice> notice;
  const auto offers = group.gather(step, [&] {
    const Memory& own = region.on[group.rank()] = provide();
    region.misalignment = reinterpret_cast<std::uintptr_t>(own.get()) % kPackBytes;
    if (const auto address = heap != nullptr ? heap->locate(own.get(), bytes) : std::nullopt) {
      return bootstrap::encode(
          Offer{.bytes = bytes, .misalignment = *region.misalignment, .in_heap = address});
    }
    ExportedMemory exported = device->export_memory(own.get(), bytes);
    std::random_device random;
    const std::uint64_t ticket = std::uint64_t{random()} << 32 | random();
    notice = noticeboard().post(ticket, {own, device});
    return bootstrap::encode(Offer{exported.handle, ticket, bytes, *region.misalignment},
                             std::move(exported.fd));
  });
  group.together(step, [&] {
    for (int peer = 0; peer < group.world(); ++peer) {
      if (peer == group.rank()) continue;
      const auto offer = bootstrap::decode<Offer>(offers[peer]);
      region.bytes = std::min<std::size_t>(region.bytes, offer.bytes);
      if (region.misalignment != offer.misalignment) region.misalignment.reset();
      const auto neighbour = noticeboard().find(offer.ticket);
      if (offer.in_heap) {
        region.on[peer] = heap->map(*offer.in_heap);
      } else if (neighbour && offer.handle.transport == Transport::ipc) {
        device->enable_access_to(*neighbour->device);
        region.on[peer] = neighbour->memory;
      } else {
        region.on[peer] = device->import_memory(offer.handle, offers[peer].fd.get());
      }
    }
  });
  return region;
}

void Sharing::unmap(const Region& region) const {
  for (const Memory& memory : std::span(region.on).first(group.world())) device->unmap(memory);
}

void Sharing::remap(std::string_view step, const Region& region, MemoryUse use,
                    const std::function<void(std::byte*)>& prepare) const {
  const auto offers = group.gather(step, [&] {
    const Memory& own = region.on[group.rank()];
    device->map_new(own, use);
    if (prepare) prepare(own.get());
    ExportedMemory exported = device->export_memory(own.get(), region.bytes);
    return bootstrap::encode(exported.handle, std::move(exported.fd));
  });
  group.together(step, [&] {
    for (int peer = 0; peer < group.world(); ++peer) {
      if (peer != group.rank()) device->map_imported(region.on[peer], offers[peer].fd.get());
    }
  });
}

}  // namespace jitccl
