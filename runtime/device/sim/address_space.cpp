#include "runtime/device/sim/address_space.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <jitccl/error.hpp>
#include <mutex>

#include "jit/files.hpp"

namespace jitccl::sim {

struct Mapping {
  Mapping(UniqueFd file, std::size_t size, Transport kind, std::string name, bool imported)
      : fd(std::move(file)),
        bytes(size),
        transport(kind),
        label(std::move(name)),
        foreign(imported) {
    void* const address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
    if (address == MAP_FAILED) jit::throw_system_error("map simulated memory", errno);
    data = static_cast<std::byte*>(address);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { ::munmap(data, bytes); }

  [[nodiscard]] std::size_t offset_of(const void* address) const {
    return reinterpret_cast<u64>(address) - reinterpret_cast<u64>(data);
  }
  [[nodiscard]] bool holds(const void* address) const { return offset_of(address) < bytes; }

  UniqueFd fd;
  std::size_t bytes;
  Transport transport;
  std::string label;
  bool foreign;
  std::optional<int> gpu;  ///< Host memory and another process's have none.
  std::byte* data = nullptr;
  std::weak_ptr<std::byte> owner;
  static inline std::atomic<u64> last_id = 0;
  u64 id = ++last_id;
};

namespace {

class Table {
 public:
  Mappings get() {
    const std::scoped_lock lock(mutex_);
    return mappings_;
  }

  /// Lists the mapping for as long as the result is kept.
  Memory add(const std::shared_ptr<Mapping>& mapping) {
    Memory memory(mapping->data, [this, listed = mapping.get()](std::byte*) {
      edit([&](auto& list) { std::erase_if(list, [&](auto& m) { return m.get() == listed; }); });
    });
    mapping->owner = memory;
    edit([&](auto& list) { list.push_back(mapping); });
    return memory;
  }

 private:
  template <class Change>
  void edit(Change change) {
    const std::scoped_lock lock(mutex_);
    auto list = std::make_shared<std::vector<std::shared_ptr<Mapping>>>(*mappings_);
    change(*list);
    mappings_ = std::move(list);
  }

  std::mutex mutex_;
  Mappings mappings_ = std::make_shared<Mappings::element_type>();
};

/// Never destroyed, since a static object of the caller's may own memory.
Table& table() {
  static Table& instance = *new Table;
  return instance;
}

UniqueFd duplicate(int fd) {
  UniqueFd copy(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy) jit::throw_system_error("share simulated memory", errno);
  return copy;
}

std::pair<dev_t, ino_t> identity(int fd) {
  struct stat status{};
  if (::fstat(fd, &status) != 0) jit::throw_system_error("examine simulated memory", errno);
  return {status.st_dev, status.st_ino};
}

}  // namespace

Memory allocate(std::size_t bytes, Transport transport, std::string label, std::optional<int> gpu) {
  // A memfd takes its pages only when they are touched, and then too late for an error.
  if (bytes / ::sysconf(_SC_PAGESIZE) > static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES))) {
    throw Error(ErrorCode::device,
                fmt::format("the simulator cannot allocate {} bytes: the host has less", bytes));
  }
  bytes = std::max<std::size_t>(bytes, 1);
  UniqueFd fd(::memfd_create("jitccl-sim", MFD_CLOEXEC));
  if (!fd || ::ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0) {
    jit::throw_system_error("allocate simulated memory", errno);
  }
  const auto mapping =
      std::make_shared<Mapping>(std::move(fd), bytes, transport, std::move(label), false);
  mapping->gpu = gpu;
  return table().add(mapping);
}

ExportedMemory export_memory(const void* data, std::size_t bytes) {
  const Mappings mappings = current_mappings();
  for (const auto& mapping : *mappings) {
    const std::size_t offset = mapping->offset_of(data);
    if (!mapping->holds(data) || bytes > mapping->bytes - offset) continue;
    return {{.transport = mapping->transport, .allocation_bytes = mapping->bytes, .offset = offset},
            duplicate(mapping->fd.get())};
  }
  throw Error(ErrorCode::unsupported, "the buffer does not lie within one simulated allocation");
}

Memory import_memory(const MemoryHandle& handle, int fd) {
  const Mappings mappings = current_mappings();
  const auto wanted = identity(fd);
  Memory whole;
  for (const auto& mapping : *mappings) {
    if (!whole && identity(mapping->fd.get()) == wanted) whole = mapping->owner.lock();
  }
  if (!whole) {
    whole =
        table().add(std::make_shared<Mapping>(duplicate(fd), handle.allocation_bytes,
                                              handle.transport, "another process's memory", true));
  }
  return {whole, whole.get() + handle.offset};
}

AllocationRange allocation_of(const void* address) {
  const Mappings mappings = current_mappings();
  for (const auto& mapping : *mappings) {
    if (!mapping->holds(address)) continue;
    return {mapping->data, mapping->bytes, mapping->id, mapping->transport, /*is_expandable=*/true};
  }
  throw Error(ErrorCode::unsupported, "the buffer is not the simulator's device memory");
}

void discard(const void* address) {
  const AllocationRange range = allocation_of(address);
  if (::madvise(range.base, range.bytes, MADV_REMOVE) != 0) {
    jit::throw_system_error("give back simulated memory", errno);
  }
}

Mappings current_mappings() { return table().get(); }

bool is_device_memory(const Mappings& mappings, const void* address) {
  return std::ranges::any_of(*mappings, [&](const auto& m) { return m->holds(address); });
}

bool maps_other_processes(const Mappings& mappings) {
  return std::ranges::any_of(*mappings, [](const auto& mapping) { return mapping->foreign; });
}

Bounds::Bounds(const Mappings& mappings, const std::vector<Extent>& buffers) {
  for (const Extent& buffer : buffers) {
    if (buffer.bytes == 0) continue;
    ranges_.push_back({reinterpret_cast<u64>(buffer.data), buffer.bytes, nullptr});
  }
  for (const auto& mapping : *mappings) {
    const auto inside = [&](const Extent& buffer) { return mapping->holds(buffer.data); };
    if (std::ranges::any_of(buffers, inside)) continue;
    ranges_.push_back({reinterpret_cast<u64>(mapping->data), mapping->bytes, mapping.get()});
  }
}

bool Bounds::allow(const void* address, std::size_t bytes) const {
  // Kernels stay in one range, or go through the ranks' in turn.
  for (std::size_t tried = 0; tried < ranges_.size(); ++tried) {
    const Range& range = ranges_[last_hit_];
    const u64 offset = reinterpret_cast<u64>(address) - range.begin;
    if (offset < range.bytes && bytes <= range.bytes - offset) return true;
    if (++last_hit_ == ranges_.size()) last_hit_ = 0;
  }
  return false;
}

std::optional<int> Bounds::gpu_of_last() const {
  const Mapping* const mapping = ranges_[last_hit_].mapping;
  return mapping != nullptr ? mapping->gpu : std::nullopt;
}

std::string Bounds::describe(const void* address) const {
  constexpr u64 kNear = 1 << 20;
  const auto at = reinterpret_cast<u64>(address);
  const auto distance = [&](const Range& range) {
    return at < range.begin ? range.begin - at : at - std::min(at, range.begin + range.bytes - 1);
  };
  const auto nearest = std::ranges::min_element(ranges_, {}, distance);
  if (nearest == ranges_.end() || distance(*nearest) > kNear) {
    return fmt::format("address {:#x}", at);
  }
  return fmt::format("offset {} of {} ({} bytes)", static_cast<long long>(at - nearest->begin),
                     nearest->mapping != nullptr ? nearest->mapping->label : "a buffer of the call",
                     nearest->bytes);
}

}  // namespace jitccl::sim
