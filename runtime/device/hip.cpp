#include <fcntl.h>
#include <fmt/core.h>

#include <bit>
#include <cstring>
#include <mutex>
#include <set>

#include "cache/key.hpp"
#include "runtime/base/log.hpp"
#include "runtime/device/gpu_device.hpp"
#include "runtime/device/hip_api.hpp"

namespace jitccl::hip {
namespace {

using gpu::Allocation;
using gpu::AllocationHandle;

/// Earlier releases take a descriptor's address, and crash on its value.
constexpr Release kImportsByValue{7, 1};
/// In earlier releases an instantiated graph may lose its user objects with the graph that it came
/// from.
constexpr Release kKeepsUserObjects{6, 3};
/// For when the runtime cannot ask the driver and answers 0, which would end every wait at once.
constexpr int kUsualClockKilohertz = 100'000;

/// HSA_AMD_LINK_INFO_TYPE_XGMI, which the HSA runtime's header defines and HIP's does not.
constexpr std::uint32_t kLinkIsXgmi = 4;

PciAddress address_of(const Api& api, int index) {
  PciAddress text{};
  api.device_address(text.data(), text.size() - 1, index);
  return pci_address(text.data());
}

/// HIP tells only of the `count` devices that this process sees.
LinkKind link_between(const Api& api, int count, int own, const PciAddress& peer) {
  for (int index = 0; index < count; ++index) {
    if (index == own || address_of(api, index) != peer) continue;
    std::uint32_t type = 0;
    std::uint32_t hops = 0;
    if (api.link_type.attempt(own, index, &type, &hops) != 0) break;
    return type == kLinkIsXgmi ? LinkKind::xgmi : pcie_link(address_of(api, own), peer);
  }
  return LinkKind::unknown;
}

class HipDevice final : public gpu::GpuDevice {
 public:
  HipDevice(const std::shared_ptr<const Api>& api, DeviceInfo info)
      : GpuDevice(api, std::move(info)), hip_(*api) {}

  Memory allocate(std::size_t bytes, Transport transport, MemoryUse use) override {
    Memory memory = GpuDevice::allocate(bytes, transport, use);
    return transport == Transport::vmm ? memory : remember(memory);
  }

  void enable_access_to(Device& peer) override {
    if (peer.info().index == info().index) return;
    const Current current(*this);
    hip_.enable_peer_access.check(hip_.enable_peer_access.attempt(peer.info().index, 0),
                                  gpu::kErrorPeerAccessAlreadyEnabled);
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    const Current current(*this);
    hip_.copy(to, from, bytes, kCopyByAddress, stream);
  }

  void keep_with_graph(Stream stream, std::shared_ptr<void> token) override {
    if (hip_.release < kKeepsUserObjects) {
      throw Error(ErrorCode::unsupported, "before 6.3, ROCm does not say when a graph has gone");
    }
    GpuDevice::keep_with_graph(stream, std::move(token));
  }

 protected:
  void copy_rows_at_once(const RowCopy& what, Stream stream) override {
    hip_.copy_2d(what.to, what.to_pitch, what.from, what.from_pitch, what.bytes, what.rows,
                 kCopyByAddress, stream);
  }

  [[nodiscard]] std::intptr_t enter() const override {
    int previous = 0;
    hip_.get_device(&previous);
    if (previous != info().index) hip_.set_device(info().index);
    return previous;
  }

  void leave(std::intptr_t previous) const noexcept override {
    if (previous != info().index) hip_.set_device.attempt(static_cast<int>(previous));
  }

  void* allocate_exportable(std::size_t bytes, MemoryUse use) override {
    if (use != MemoryUse::signals) return GpuDevice::allocate_exportable(bytes, use);
    void* data = nullptr;
    hip_.allocate_with_flags(&data, bytes, kMallocUncached);
    return data;
  }

  AllocationHandle create_physical(std::size_t bytes, gpu::AllocationProperties properties,
                                   MemoryUse use) override {
    if (use == MemoryUse::signals) {
      gpu::AllocationProperties uncached = properties;
      uncached.type = kAllocationUncached;
      AllocationHandle handle = 0;
      const int status = hip_.vmm_create.attempt(&handle, bytes, &uncached, 0);
      hip_.vmm_create.check(status, kErrorInvalidValue);
      if (status == 0) return handle;
      log(LogLevel::warning, "this ROCm has no uncached VMM memory, so signals use the plain kind");
    }
    return GpuDevice::create_physical(bytes, properties, use);
  }

  AllocationHandle import_descriptor(int fd) override {
    if (hip_.release < kImportsByValue) {
      AllocationHandle handle = 0;
      hip_.vmm_import(&handle, &fd, gpu::kHandleTypeFd);
      return handle;
    }
    // Descriptor 0 would be refused as a null pointer.
    const UniqueFd nonzero(fd == 0 ? ::fcntl(fd, F_DUPFD_CLOEXEC, 1) : -1);
    return GpuDevice::import_descriptor(fd == 0 ? nonzero.get() : fd);
  }

  // In ROCm 6 and early releases of 7, hipMemRetainAllocationHandle crashes on ordinary memory and
  // adds no reference to the other kind. So the device remembers its own memory, and the VMM
  // memory of a caller is not shared.
  std::shared_ptr<Allocation> allocation_at(void* base) override {
    if (const auto mapping = mapping_at(base)) return mapping->allocation;
    {
      const std::scoped_lock lock(mutex_);
      if (own_.contains(base)) return nullptr;
    }
    refuse_vmm_memory(base);
    return nullptr;
  }

 private:
  /// hipIpcGetMemHandle accepts VMM memory, and is reported to corrupt the Linux kernel's state
  /// with it. hipMemGetAccess succeeds for all VMM memory. It also does for plain memory that
  /// starts just where a mapping ends, so the device's own memory is never put to this test.
  void refuse_vmm_memory(void* base) const {
    const gpu::Location location{.id = info().index};
    std::uint64_t access = 0;
    const int status = hip_.vmm_get_access.attempt(&access, &location, base);
    hip_.vmm_get_access.check(status, kErrorInvalidValue);
    if (status != 0) return;
    throw Error(ErrorCode::unsupported, "ROCm cannot safely share the caller's VMM memory");
  }

  /// Keeps `memory` in own_ for as long as the result lives.
  Memory remember(const Memory& memory) {
    Memory result(memory.get(), [this, kept = memory](std::byte* base) mutable {
      {
        const std::scoped_lock lock(mutex_);
        own_.erase(base);
      }
      // This comes last, as it may end the device, and lets the address be given out again.
      kept.reset();
    });
    const std::scoped_lock lock(mutex_);
    own_.insert(result.get());
    return result;
  }

  const Api& hip_;
  std::mutex mutex_;
  std::set<void*> own_;  ///< Its memory of Transport::ipc.
};

class HipBackend final : public gpu::GpuBackend {
 public:
  explicit HipBackend(const Runtime& runtime)
      : GpuBackend(runtime.api), api_(runtime.api), used_by_program_(runtime.used_by_program) {}

  std::shared_ptr<Device> open(const DeviceRequest& request) override {
    DeviceInfo info = select(request, callers_device(request));
    info.backend = "hip";
    info.uuid = identity(info);
    const int kilohertz = attribute(info.index, kAttributeWallClockKilohertz);
    info.clock_ticks_per_ms = kilohertz > 0 ? kilohertz : kUsualClockKilohertz;
    return std::make_shared<HipDevice>(api_, std::move(info));
  }

 protected:
  [[nodiscard]] std::string version() const override {
    return fmt::format("{}.{}", api_->release.major, api_->release.minor);
  }
  [[nodiscard]] std::string processor(int index) const override {
    Properties properties{};
    api_->device_properties(&properties, index);
    const auto& name = properties.gcn_arch_name;
    return {name.data(), ::strnlen(name.data(), name.size())};
  }
  [[nodiscard]] int multiprocessors(int index) const override {
    return attribute(index, kAttributeMultiprocessors);
  }
  void locate(DeviceInfo& info) const override {
    info.address = address_of(*api_, info.index);
    info.links_to = [api = api_, count = device_count(),
                     own = info.index](std::span<const PciAddress> peers) {
      std::vector<LinkKind> kinds;
      for (const PciAddress& peer : peers) kinds.push_back(link_between(*api, count, own, peer));
      return kinds;
    };
  }

 private:
  /// Every thread starts on device 0. That is a choice only in a program that uses HIP itself.
  [[nodiscard]] std::optional<int> callers_device(const DeviceRequest& request) const {
    int current = 0;
    api_->get_device(&current);
    return current != 0 || (used_by_program_ && !request.is_from_python) ? std::optional(current)
                                                                         : std::nullopt;
  }

  /// Devices without a serial number all have one UUID, and so may the partitions of a GPU. Their
  /// PCI addresses differ, the partitions' in the function number.
  [[nodiscard]] static std::array<char, 16> identity(const DeviceInfo& info) {
    return std::bit_cast<std::array<char, 16>>(
        cache::digest({std::string_view(info.uuid.data(), info.uuid.size()), info.address.data()}));
  }

  std::shared_ptr<const Api> api_;
  bool used_by_program_;
};

}  // namespace
}  // namespace jitccl::hip

std::shared_ptr<jitccl::Backend> jitccl::open_hip(const Settings& settings) {
  return std::make_shared<hip::HipBackend>(hip::open_runtime(settings));
}
