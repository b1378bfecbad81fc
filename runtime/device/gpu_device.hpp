#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "runtime/base/this_process.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/device/gpu_api.hpp"

namespace jitccl::gpu {

/// One reference to a physical allocation of the VMM calls.
class Allocation {
 public:
  Allocation(const Api& api, AllocationHandle handle) : api_(api), handle_(handle) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { api_.vmm_release.attempt(handle_); }

  [[nodiscard]] AllocationHandle handle() const { return handle_; }

 private:
  const Api& api_;
  AllocationHandle handle_;
};

/// All that CUDA and HIP do alike. A vendor adds how its device is made current, and the few calls
/// that differ.
class GpuDevice : public Device, public std::enable_shared_from_this<GpuDevice> {
 public:
  /// Makes the device current on this thread for a while.
  class Current {
   public:
    explicit Current(const GpuDevice& device) : device_(device), previous_(device.enter()) {}
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current() { device_.leave(previous_); }

   private:
    const GpuDevice& device_;
    std::intptr_t previous_;
  };

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] const Api& api() const { return *api_; }

  Memory allocate(std::size_t bytes, Transport transport, MemoryUse use) override;
  Memory allocate_host(std::size_t bytes) override;
  ExportedMemory export_memory(void* data, std::size_t bytes) override;
  Memory import_memory(const MemoryHandle& handle, int fd) override;
  Memory import_side_by_side(std::span<const ExportedMemory> parts) override;
  void unmap(const Memory& memory) override;
  void map_new(const Memory& unmapped, MemoryUse use) override;
  void map_imported(const Memory& unmapped, int fd) override;
  AllocationRange allocation_of(const void* address) override;
  void copy_rows(const RowCopy& what, Stream stream) override;
  void fill(void* to, std::uint32_t word, std::size_t words, Stream stream) override;
  std::vector<Function> load(std::string_view image,
                             std::span<const std::string> entry_points) override;
  void launch(const Launch& launch) override;
  std::uint64_t capture_id(Stream stream) override;
  void keep_with_graph(Stream stream, std::shared_ptr<void> token) override;
  void order(Stream earlier, Stream later) override;
  void synchronize(Stream stream) override;
  void synchronize_all() override;
  std::unique_ptr<Queue> make_queue() override;
  std::unique_ptr<Queue> make_urgent_queue() override;
  std::shared_ptr<void> ignore_captures() override;
  void while_current(const std::function<void()>& work) override;

  /// Takes ownership of a resource: `release(resource)` runs with the device current.
  template <class T, class Release>
  std::shared_ptr<T> own(T* resource, const Release& release) {
    return {resource, [self = shared_from_this(), release](T* owned) {
              if (!self->birthplace_.is_here()) return;  // It is the parent's.
              try {
                const Current current(*self);
                release(owned);
              } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                // The driver has shut down or lost the context, and the resource with it.
              }
            }};
  }
  template <class T>
  std::shared_ptr<T> own(T* resource, const Call<void*>& release) {
    return own(resource, [&release](T* owned) { release(owned); });
  }

  /// A new event. The device must be current.
  std::shared_ptr<void> make_event(unsigned flags);

 protected:
  GpuDevice(std::shared_ptr<const Api> api, DeviceInfo info)
      : api_(std::move(api)), info_(std::move(info)) {}

  /// Makes the device current, and returns what `leave` needs to undo that.
  [[nodiscard]] virtual std::intptr_t enter() const = 0;
  virtual void leave(std::intptr_t previous) const noexcept = 0;
  using ContextId = std::pair<void*, std::uint64_t>;
  /// It is equal for the devices of this process that can run each other's modules.
  [[nodiscard]] virtual ContextId context_id() const { return {nullptr, info_.index}; }
  /// `copy_rows` as one call of the driver. The device is current.
  virtual void copy_rows_at_once(const RowCopy& what, Stream stream) = 0;
  /// Memory for Transport::ipc, which Api::free releases.
  virtual void* allocate_exportable(std::size_t bytes, MemoryUse use);
  /// Physical memory for Transport::vmm.
  virtual AllocationHandle create_physical(std::size_t bytes, AllocationProperties properties,
                                           MemoryUse use);
  virtual AllocationHandle import_descriptor(int fd);
  /// What is mapped at `base`; null for memory that the VMM calls did not make.
  virtual std::shared_ptr<Allocation> allocation_at(void* base);

  /// Addresses that this device has reserved for one allocation.
  struct Mapping {
    std::byte* start;
    std::size_t bytes;
    std::shared_ptr<Allocation> allocation;  ///< It is null while nothing is mapped.
  };
  /// Null unless one of this device's own mappings starts there.
  std::shared_ptr<Mapping> mapping_at(const void* start);

  [[nodiscard]] virtual AllocationProperties properties() const {
    return {.location = {.id = info_.index}};
  }

 private:
  /// Peer access does not cover VMM memory, so each GPU that could reach it is let in by name.
  void open_to_other_devices(const Memory& memory, std::size_t bytes);
  Memory reserve(std::size_t bytes);
  /// Maps the whole of an allocation, and keeps it for as long.
  Memory map(AllocationHandle handle, std::size_t bytes);
  /// The same at `start`. It keeps the reserved `range` too.
  Memory map_at(const Memory& range, std::byte* start, std::shared_ptr<Allocation> allocation,
                std::size_t bytes);
  void attach(Mapping& mapping, std::shared_ptr<Allocation> allocation);
  void detach(Mapping& mapping);

  std::shared_ptr<const Api> api_;
  DeviceInfo info_;
  Birthplace birthplace_;
  std::mutex mappings_mutex_;
  std::map<const void*, std::weak_ptr<Mapping>> mappings_;
};

/// All that the CUDA and HIP back ends do alike.
class GpuBackend : public Backend {
 public:
  [[nodiscard]] int device_count() const override { return device_count_; }
  void describe(BackendSummary& summary) const override;

 protected:
  /// Starts the driver.
  explicit GpuBackend(std::shared_ptr<const Api> api);

  [[nodiscard]] virtual std::string version() const = 0;
  /// A compute capability or a gcnArchName, as `jit::parse_target` reads it.
  [[nodiscard]] virtual std::string processor(int index) const = 0;
  [[nodiscard]] virtual int multiprocessors(int index) const = 0;

  /// Fills in the address and `links_to`.
  virtual void locate(DeviceInfo& info) const = 0;

  [[nodiscard]] int attribute(int index, int which) const;
  /// The device that `request` asks for, when the calling thread's is `current`.
  [[nodiscard]] DeviceInfo select(const DeviceRequest& request, std::optional<int> current) const;

 private:
  [[nodiscard]] std::string device_name(int index) const;

  std::shared_ptr<const Api> api_;
  int device_count_ = 0;
};

}  // namespace jitccl::gpu
