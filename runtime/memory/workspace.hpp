#pragma once

#include "runtime/memory/region.hpp"

namespace jitccl {

/// The memory through which ranks signal and stage, mapped by all:
///
///     Signals | mailbox x 2 banks | its notes | sources x 2 banks | sinks x 2 banks
struct Workspace {
  static constexpr std::size_t kMinBytes = std::size_t{1} << 20;
  static constexpr std::size_t kMaxBytes = std::size_t{4} << 30;

  Region region;
  Transport transport = Transport::automatic;
  Window mailbox{};
  Window sources{};
  Window sinks{};

  [[nodiscard]] Signals* signals(int rank) const {
    return reinterpret_cast<Signals*>(region.on[rank].get());
  }
};

/// Collective: sets up a workspace over the first transport that is proven to work for all ranks.
Workspace make_workspace(bootstrap::Group& group, const std::shared_ptr<Device>& device,
                         std::size_t bytes, std::span<const Transport> transports);

}  // namespace jitccl
