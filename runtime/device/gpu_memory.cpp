#include <fcntl.h>

#include <jitccl/error.hpp>

#include "runtime/device/gpu_device.hpp"

namespace jitccl::gpu {
namespace {

/// Smaller allocations share their pages, and so their IPC handle, with unrelated ones.
constexpr std::size_t kIpcGranularity = std::size_t{2} << 20;

std::size_t round_up(std::size_t bytes, std::size_t step) {
  return (bytes + step - 1) / step * step;
}

std::byte* as_bytes(void* pointer) { return static_cast<std::byte*>(pointer); }

}  // namespace

void* GpuDevice::allocate_exportable(std::size_t bytes, MemoryUse /*use*/) {
  void* data = nullptr;
  api_->allocate(&data, bytes);
  return data;
}

AllocationHandle GpuDevice::create_physical(std::size_t bytes, AllocationProperties properties,
                                            MemoryUse /*use*/) {
  AllocationHandle handle = 0;
  api_->vmm_create(&handle, bytes, &properties, 0);
  return handle;
}

std::shared_ptr<Allocation> GpuDevice::allocation_at(void* base) {
  AllocationHandle handle = 0;
  if (api_->vmm_retain.attempt(&handle, base) != 0) return nullptr;
  return std::make_shared<Allocation>(*api_, handle);
}

AllocationHandle GpuDevice::import_descriptor(int fd) {
  AllocationHandle handle = 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the descriptor travels in the pointer's place.
  api_->vmm_import(&handle, reinterpret_cast<void*>(std::intptr_t{fd}), kHandleTypeFd);
  return handle;
}

Memory GpuDevice::allocate(std::size_t bytes, Transport transport, MemoryUse use) {
  const Current current(*this);
  if (transport != Transport::vmm) {
    return own(as_bytes(allocate_exportable(round_up(bytes, kIpcGranularity), use)), api_->free);
  }
  const AllocationProperties wanted = properties();
  std::size_t granularity = 0;
  api_->vmm_granularity(&granularity, &wanted, kGranularityRecommended);
  bytes = round_up(bytes, granularity);
  Memory memory = map(create_physical(bytes, wanted, use), bytes);
  if (use == MemoryUse::data) open_to_other_devices(memory, bytes);
  return memory;
}

void GpuDevice::open_to_other_devices(const Memory& memory, std::size_t bytes) {
  int devices = 0;
  api_->device_count(&devices);
  for (int other = 0; other < devices; ++other) {
    int can_reach = 0;
    if (other != info_.index) api_->can_access_peer(&can_reach, other, info_.index);
    const AccessDescription access{.location = {.id = other}};
    if (can_reach != 0) api_->vmm_set_access(memory.get(), bytes, &access, 1);
  }
}

Memory GpuDevice::reserve(std::size_t bytes) {
  void* address = nullptr;
  api_->vmm_reserve(&address, bytes, 0, nullptr, 0);
  return own(as_bytes(address), [this, bytes](void* start) { api_->vmm_unreserve(start, bytes); });
}

void GpuDevice::attach(Mapping& mapping, std::shared_ptr<Allocation> allocation) {
  api_->vmm_map(mapping.start, mapping.bytes, 0, allocation->handle(), 0);
  mapping.allocation = std::move(allocation);
  const AccessDescription access{.location = {.id = info_.index}};
  api_->vmm_set_access(mapping.start, mapping.bytes, &access, 1);
}

void GpuDevice::detach(Mapping& mapping) {
  if (const auto held = std::move(mapping.allocation))
    api_->vmm_unmap(mapping.start, mapping.bytes);
}

Memory GpuDevice::map_at(const Memory& range, std::byte* start,
                         std::shared_ptr<Allocation> allocation, std::size_t bytes) {
  const auto mapping = std::make_shared<Mapping>(start, bytes);
  Memory memory = own(start, [this, range, mapping](void* first) {
    std::unique_lock lock(mappings_mutex_);
    mappings_.erase(first);
    lock.unlock();
    detach(*mapping);
  });
  attach(*mapping, std::move(allocation));
  const std::scoped_lock lock(mappings_mutex_);
  mappings_[start] = mapping;
  return memory;
}

Memory GpuDevice::map(AllocationHandle handle, std::size_t bytes) {
  auto allocation = std::make_shared<Allocation>(*api_, handle);
  const Memory range = reserve(bytes);
  return map_at(range, range.get(), std::move(allocation), bytes);
}

std::shared_ptr<GpuDevice::Mapping> GpuDevice::mapping_at(const void* start) {
  const std::scoped_lock lock(mappings_mutex_);
  const auto found = mappings_.find(start);
  return found != mappings_.end() ? found->second.lock() : nullptr;
}

void GpuDevice::unmap(const Memory& memory) {
  const Current current(*this);
  detach(*mapping_at(memory.get()));
}

void GpuDevice::map_new(const Memory& unmapped, MemoryUse use) {
  const Current current(*this);
  const auto mapping = mapping_at(unmapped.get());
  attach(*mapping,
         std::make_shared<Allocation>(*api_, create_physical(mapping->bytes, properties(), use)));
}

void GpuDevice::map_imported(const Memory& unmapped, int fd) {
  const Current current(*this);
  attach(*mapping_at(unmapped.get()), std::make_shared<Allocation>(*api_, import_descriptor(fd)));
}

Memory GpuDevice::import_side_by_side(std::span<const ExportedMemory> parts) {
  const Current current(*this);
  std::size_t total = 0;
  for (const ExportedMemory& part : parts) total += part.handle.allocation_bytes;
  const Memory range = reserve(total);
  const auto mappings = std::make_shared<std::vector<Memory>>();
  std::byte* next = range.get();
  for (const auto& [handle, fd] : parts) {
    const auto allocation = std::make_shared<Allocation>(*api_, import_descriptor(fd.get()));
    mappings->push_back(map_at(range, next, allocation, handle.allocation_bytes));
    next += handle.allocation_bytes;
  }
  return {mappings, range.get()};
}

AllocationRange GpuDevice::allocation_of(const void* address) {
  const Current current(*this);
  void* const inside = const_cast<void*>(address);
  void* base = nullptr;
  AllocationRange range;
  api_->address_range(&base, &range.bytes, inside);
  range.base = as_bytes(base);
  api_->pointer_attribute(&range.id, kPointerBufferId, inside);  // HIP writes only the low half.
  if (allocation_at(base) == nullptr) return range;
  std::size_t reserved = 0;
  api_->pointer_attribute(&reserved, kPointerRangeSize, inside);
  range.transport = Transport::vmm;
  range.is_expandable = reserved > range.bytes;
  return range;
}

Memory GpuDevice::allocate_host(std::size_t bytes) {
  const Current current(*this);
  void* data = nullptr;
  api_->allocate_host(&data, bytes, kHostAllocPortable | kHostAllocMapped);
  return own(as_bytes(data), api_->free_host);
}

ExportedMemory GpuDevice::export_memory(void* data, std::size_t bytes) {
  const Current current(*this);
  ExportedMemory exported;
  void* base = nullptr;
  std::size_t allocation_bytes = 0;
  api_->address_range(&base, &allocation_bytes, data);
  exported.handle.allocation_bytes = allocation_bytes;
  exported.handle.offset = as_bytes(data) - as_bytes(base);
  if (bytes > allocation_bytes - exported.handle.offset) {
    throw Error(ErrorCode::unsupported, "the buffer does not lie within one allocation");
  }

  if (const auto allocation = allocation_at(base)) {
    int fd = -1;
    api_->vmm_export(&fd, allocation->handle(), kHandleTypeFd, 0);
    exported.fd = UniqueFd(fd);
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    exported.handle.transport = Transport::vmm;
  } else {
    IpcHandle ipc{};
    api_->ipc_export(&ipc, base);
    exported.handle.ipc = ipc.bytes;
  }
  return exported;
}

Memory GpuDevice::import_memory(const MemoryHandle& handle, int fd) {
  const Current current(*this);
  Memory whole;
  if (handle.transport == Transport::vmm) {
    whole = map(import_descriptor(fd), handle.allocation_bytes);
  } else {
    void* base = nullptr;
    api_->ipc_open(&base, {handle.ipc}, kIpcLazyEnablePeerAccess);
    whole = own(as_bytes(base), api_->ipc_close);
  }
  return {whole, whole.get() + handle.offset};
}

void GpuDevice::copy_rows(const RowCopy& what, Stream stream) {
  constexpr std::size_t kMaxPitch = 0x7FFF'FFFF;
  if (what.to_pitch == what.bytes && what.from_pitch == what.bytes) {
    copy(what.to, what.from, what.rows * what.bytes, stream);
  } else if (what.rows == 1 || what.to_pitch > kMaxPitch || what.from_pitch > kMaxPitch) {
    Device::copy_rows(what, stream);
  } else {
    const Current current(*this);
    copy_rows_at_once(what, stream);
  }
}

void GpuDevice::fill(void* to, std::uint32_t word, std::size_t words, Stream stream) {
  const Current current(*this);
  api_->fill(to, word, words, stream);
}

}  // namespace jitccl::gpu
