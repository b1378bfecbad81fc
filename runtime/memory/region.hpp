#pragma once

#include <array>
#include <functional>

#include "runtime/bootstrap/group.hpp"
#include "runtime/device/device.hpp"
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

/// Collective: every rank offers the `bytes` that `provide` returns, and maps those of the others.
/// It succeeds on all ranks or throws on all.
Region share(bootstrap::Group& group, const std::shared_ptr<Device>& device, std::string_view step,
             std::size_t bytes, const std::function<Memory()>& provide);

}  // namespace jitccl
