#pragma once

#include <array>
#include <functional>

#include "runtime/bootstrap/group.hpp"
#include "runtime/device/device.hpp"
#include "runtime/memory/symmetric_heap.hpp"
#include "templates/abi.cuh"

namespace jitccl {

/// One buffer on every rank, as this rank reaches them.
struct Region {
  std::array<Memory, kMaxRanks> on;  ///< By rank.
  std::size_t bytes = 0;             ///< The size of the smallest.
  /// Where every rank's buffer starts within a pack; empty if they differ.
  std::optional<std::size_t> misalignment;

  /// The region from `offset` on, for a kernel.
  [[nodiscard]] Window window(std::size_t offset, std::size_t bank_bytes = 0) const;
  /// Unmaps the peers' buffers, which all ranks must do before any frees its own.
  void unmap_peers(int own_rank);
};

/// How one rank gets memory that its peers map, and maps theirs. Its steps are collective, and
/// succeed on all ranks or throw on all.
struct Sharing {
  /// New memory, which `prepare` fills before any peer learns of it.
  [[nodiscard]] Region allocate(std::string_view step, std::size_t bytes, MemoryUse use,
                                const std::function<void(std::byte*)>& prepare = {}) const;
  /// Every rank offers the `bytes` that `provide` returns.
  [[nodiscard]] Region share(std::string_view step, std::size_t bytes,
                             const std::function<Memory()>& provide) const;
  // The next two are for a region from `allocate` over Transport::vmm, which keeps its addresses.
  /// Gives back this rank's share in its memory. It is not collective, and may be repeated.
  void unmap(const Region& region) const;
  /// Puts new memory behind a region that all ranks have unmapped.
  void remap(std::string_view step, const Region& region, MemoryUse use,
             const std::function<void(std::byte*)>& prepare = {}) const;

  bootstrap::Group& group;
  std::shared_ptr<Device> device;
  Transport transport;
  SymmetricHeap* heap;  ///< For Transport::nvshmem.
};

}  // namespace jitccl
