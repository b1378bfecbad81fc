#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/device/device.hpp"
#include "templates/abi.cuh"

namespace jitccl::sim {

struct Mapping;
/// The simulated memory of this process at one moment, which stays mapped while this is held. So
/// as on a GPU, freeing memory does not take it from the work that is already enqueued.
using Mappings = std::shared_ptr<const std::vector<std::shared_ptr<Mapping>>>;

// Device memory is a memfd, which other processes can map. Within a process it has one address.
Memory allocate(std::size_t bytes, Transport transport, std::string label,
                std::optional<int> gpu = {});
ExportedMemory export_memory(const void* data, std::size_t bytes);
Memory import_memory(const MemoryHandle& handle, int fd);
AllocationRange allocation_of(const void* address);
/// Gives back the pages of the allocation at `address`, which then reads as zeros.
void discard(const void* address);

Mappings current_mappings();
bool is_device_memory(const Mappings& mappings, const void* address);
bool maps_other_processes(const Mappings& mappings);

/// What one kernel may access: the buffers of its launch, and every allocation that holds none.
class Bounds {
 public:
  Bounds(const Mappings& mappings, const std::vector<Extent>& buffers);

  [[nodiscard]] bool allow(const void* address, std::size_t bytes) const;
  /// The GPU that holds what was allowed last, unless it is a buffer of the launch.
  [[nodiscard]] std::optional<int> gpu_of_last() const;
  /// For people: where the address is, or what it is nearest to.
  [[nodiscard]] std::string describe(const void* address) const;

 private:
  struct Range {
    u64 begin;
    u64 bytes;
    const Mapping* mapping;  ///< Null for a buffer of the launch.
  };

  std::vector<Range> ranges_;
  mutable std::size_t last_hit_ = 0;
};

}  // namespace jitccl::sim
