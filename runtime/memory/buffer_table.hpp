#pragma once

#include <jitccl/communicator.hpp>
#include <vector>

#include "runtime/memory/region.hpp"

namespace jitccl {

/// Where a caller's range lies in a registered buffer, in terms that are the same on every rank.
struct Place {
  const Region* region = nullptr;  ///< Null for plain memory.
  std::uint64_t buffer_id = 0;
  std::size_t offset = 0;

  explicit operator bool() const { return region != nullptr; }
};

/// The buffers that the ranks have allocated or registered together.
///
/// Freeing device memory waits for running kernels, and peers must unmap it first. So dropping a
/// Buffer only marks it, and the ranks free it together, at a moment when all are on the host.
class BufferTable {
 public:
  explicit BufferTable(Sharing sharing) : sharing_(std::move(sharing)), group_(sharing_.group) {}

  Buffer allocate(std::size_t bytes);
  /// Holds `data` until it is reclaimed.
  Buffer add(const Memory& data, std::size_t bytes);
  void reclaim();

  /// Finds a range that lies in one buffer and starts on a whole pack on every rank.
  [[nodiscard]] Place find(const void* data, std::size_t bytes) const;

  [[nodiscard]] std::vector<Memory> own_memory() const;
  void unmap_peers();
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    std::uint64_t id;
    Region region;
    std::weak_ptr<void> in_use;
  };

  Buffer keep(Region region, std::size_t bytes);

  Sharing sharing_;
  bootstrap::Group& group_;
  std::vector<Entry> entries_;
  std::uint64_t last_id_ = 0;
};

}  // namespace jitccl
