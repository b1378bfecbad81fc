// The stand-in's memory: plain allocations, IPC handles and the VMM calls.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "cache/unique_fd.hpp"
#include "tests/drivers/fake_hip_core.hpp"

namespace jitccl::test::fake {
namespace {

constexpr std::size_t kGranularity = std::size_t{2} << 20;
constexpr int kEveryDevice = -1;
constexpr int kNoDevice = -2;

struct Physical {
  UniqueFd file;
  int references = 1;
};

struct Range {
  std::size_t bytes;
  int device;  ///< Which may reach it, besides those with peer access to plain memory.
  UniqueFd file;
  Physical* physical = nullptr;
  bool is_vmm = false;
  std::set<int> admitted{};  ///< The devices that hipMemSetAccess has let in.
};

struct IpcTicket {
  pid_t process;
  int fd;
  std::size_t bytes;
};

std::map<char*, Range, std::less<>> ranges;

auto range_holding(const void* data) {
  const auto* address = static_cast<const char*>(data);
  return std::ranges::find_if(ranges, [&](const auto& entry) {
    return address >= entry.first && address < entry.first + entry.second.bytes;
  });
}

Range& range_at(void* base, const std::string& kind) { return ranges.at(&find<char>(base, kind)); }

UniqueFd make_file(std::size_t bytes) {
  forbid(is_capturing(), "an allocation during capture");
  UniqueFd file(::memfd_create("device", MFD_CLOEXEC));
  require(::ftruncate(file.get(), static_cast<off_t>(bytes)) == 0);
  return file;
}

void* map_file(UniqueFd file, std::size_t bytes, int device, const std::string& kind) {
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  require(data != MAP_FAILED);
  ranges.emplace(static_cast<char*>(data), Range{bytes, device, std::move(file)});
  return track(data, kind);
}

void unmap_range(void* base, const std::string& kind) {
  ::munmap(base, range_at(base, kind).bytes);
  ranges.erase(static_cast<char*>(base));
  state().live.erase(base);
}

Physical& physical_of(void* handle) { return find<Physical>(handle, "handle"); }

void release(Physical& physical) {
  if (--physical.references == 0) destroy<Physical>(&physical, "handle");
}

bool is_before(int major, int minor) {
  return state().version < major * 10'000'000 + minor * 100'000;
}

void check(const gpu::AllocationProperties& properties) {
  require(properties.type == gpu::kAllocationPinned ||
          (properties.type == hip::kAllocationUncached && !is_before(7, 0)));
  require(properties.location.type == gpu::kLocationDevice);
  require(properties.handle_types == gpu::kHandleTypeFd);
  // Later releases allocate on the current device, whatever the location says.
  forbid(properties.location.id != current_device(), "VMM memory for another device");
}

}  // namespace

bool can_reach(const void* data, std::size_t bytes) {
  const auto found = range_holding(data);
  if (found == ranges.end()) return true;
  const auto& [base, range] = *found;
  return static_cast<const char*>(data) + bytes <= base + range.bytes &&
         (range.device == kEveryDevice || range.device == current_device() ||
          range.admitted.contains(current_device()) ||
          (!range.is_vmm && state().peer_access.contains({current_device(), range.device})));
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int hipMalloc(void** data, std::size_t bytes) {
  return serve(__func__, [&] {
    *data = map_file(make_file(bytes), bytes, current_device(), "cached memory");
  });
}

int hipExtMallocWithFlags(void** data, std::size_t bytes, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == hip::kMallocUncached);
    *data = map_file(make_file(bytes), bytes, current_device(), "uncached memory");
  });
}

int hipFree(void* data) {
  return serve_release(__func__, [&] { unmap_range(data, "memory"); });
}

int hipHostMalloc(void** data, std::size_t bytes, unsigned flags) {
  return serve(__func__, [&] {
    forbid((flags & gpu::kHostAllocMapped) == 0, "host memory that is not coherent");
    *data = map_file(make_file(bytes), bytes, kEveryDevice, "host buffer");
  });
}

int hipHostFree(void* data) {
  return serve_release(__func__, [&] { unmap_range(data, "host buffer"); });
}

int hipMemGetAddressRange(void** base, std::size_t* bytes, void* data) {
  return serve(__func__, [&] {
    const auto found = range_holding(data);
    require(found != ranges.end(), kErrorNotFound);
    *base = found->first;
    *bytes = found->second.bytes;
  });
}

int hipPointerGetAttribute(void* value, int attribute, void* data) {
  return serve(__func__, [&] {
    const auto found = range_holding(data);
    require(found != ranges.end() && attribute == gpu::kPointerBufferId);
    *static_cast<std::uint32_t*>(value) = found->second.file.get();
  });
}

int hipIpcGetMemHandle(gpu::IpcHandle* handle, void* data) {
  return serve(__func__, [&] {
    const auto found = range_holding(data);
    require(found != ranges.end() && found->second.bytes % 4096 == 0);
    forbid(found->second.is_vmm, "an IPC handle of VMM memory, which corrupts the Linux kernel");
    const IpcTicket ticket{::getpid(), found->second.file.get(), found->second.bytes};
    std::memcpy(handle->bytes.data(), &ticket, sizeof ticket);
  });
}

int hipIpcOpenMemHandle(void** data, gpu::IpcHandle handle, unsigned flags) {
  return serve(__func__, [&] {
    IpcTicket ticket{};
    std::memcpy(&ticket, handle.bytes.data(), sizeof ticket);
    require(flags == gpu::kIpcLazyEnablePeerAccess);
    require(ticket.process != ::getpid(), kErrorInvalidContext);
    const auto path =
        "/proc/" + std::to_string(ticket.process) + "/fd/" + std::to_string(ticket.fd);
    *data = map_file(UniqueFd(::open(path.c_str(), O_RDWR | O_CLOEXEC)), ticket.bytes,
                     current_device(), "IPC mapping");
  });
}

int hipIpcCloseMemHandle(void* data) {
  return serve_release(__func__, [&] { unmap_range(data, "IPC mapping"); });
}

int hipMemGetAllocationGranularity(std::size_t* bytes, const gpu::AllocationProperties* properties,
                                   int /*option*/) {
  return serve(__func__, [&] {
    check(*properties);
    *bytes = kGranularity;
  });
}

int hipMemCreate(void** handle, std::size_t bytes, const gpu::AllocationProperties* properties,
                 std::uint64_t flags) {
  return serve(__func__, [&] {
    check(*properties);
    require(flags == 0 && bytes % kGranularity == 0);
    const bool uncached = properties->type == hip::kAllocationUncached;
    *handle = track(new Physical{make_file(bytes)}, uncached ? "uncached handle" : "cached handle");
  });
}

int hipMemRetainAllocationHandle(void** /*handle*/, void* /*data*/) {
  return serve(__func__, [] { forbid(true, "a call that crashes or miscounts in ROCm 6"); });
}

int hipMemRelease(void* handle) {
  return serve_release(__func__, [&] { release(physical_of(handle)); });
}

int hipMemAddressReserve(void** data, std::size_t bytes, std::size_t /*alignment*/, void* /*hint*/,
                         std::uint64_t flags) {
  return serve(__func__, [&] {
    require(flags == 0 && bytes % kGranularity == 0);
    *data = track(::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), "range");
    ranges.emplace(static_cast<char*>(*data), Range{bytes, kNoDevice, {}, nullptr, true});
  });
}

int hipMemAddressFree(void* data, std::size_t bytes) {
  return serve_release(__func__, [&] {
    const Range& range = range_at(data, "range");
    forbid(range.physical != nullptr || range.bytes != bytes, "freeing a range that is mapped");
    unmap_range(data, "range");
  });
}

int hipMemMap(void* data, std::size_t bytes, std::size_t offset, void* handle,
              std::uint64_t flags) {
  return serve(__func__, [&] {
    Physical& physical = physical_of(handle);
    require(offset == 0 && flags == 0 && bytes == range_at(data, "range").bytes);
    require(::mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical.file.get(),
                   0) == data);
    range_at(data, "range").physical = &physical;
    ++physical.references;
  });
}

int hipMemUnmap(void* data, std::size_t bytes) {
  return serve_release(__func__, [&] {
    Range& range = range_at(data, "range");
    forbid(range.physical == nullptr || range.bytes != bytes, "unmapping what is not mapped");
    release(*std::exchange(range.physical, nullptr));
    range.admitted.clear();
  });
}

int hipMemSetAccess(void* data, std::size_t /*bytes*/, const gpu::AccessDescription* access,
                    std::size_t count) {
  return serve(__func__, [&] {
    require(count == 1 && access->flags == gpu::kAccessReadWrite && state().peers_reachable);
    range_at(data, "range").admitted.insert(access->location.id);
  });
}

int hipMemGetAccess(std::uint64_t* flags, const gpu::Location* location, void* data) {
  return serve(__func__, [&] {
    require(location->type == gpu::kLocationDevice);
    const auto found = range_holding(data);
    require(found != ranges.end());
    require(found->second.physical != nullptr || state().plain_follows_vmm);
    const Range& range = found->second;
    *flags = range.device == location->id || range.admitted.contains(location->id)
                 ? gpu::kAccessReadWrite
                 : 0;
  });
}

int hipMemExportToShareableHandle(void* fd, void* handle, int type, std::uint64_t flags) {
  return serve(__func__, [&] {
    require(type == gpu::kHandleTypeFd && flags == 0);
    *static_cast<int*>(fd) = ::dup(physical_of(handle).file.get());
  });
}

int hipMemImportFromShareableHandle(void** handle, void* fd, int type) {
  return serve(__func__, [&] {
    require(type == gpu::kHandleTypeFd && fd != nullptr);
    const auto value = reinterpret_cast<std::uintptr_t>(fd);
    const bool by_address = value > 0xFFFFF;
    forbid(by_address != is_before(7, 1), "a descriptor passed as another release takes it");
    const int number = by_address ? *static_cast<int*>(fd) : static_cast<int>(value);
    UniqueFd file(::fcntl(number, F_DUPFD_CLOEXEC, 3));
    require(file.get() >= 0);
    *handle = track(new Physical{std::move(file)}, "imported handle");
  });
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace jitccl::test::fake
