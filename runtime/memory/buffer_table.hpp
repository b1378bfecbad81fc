#pragma once

#include <jitccl/communicator.hpp>
#include <map>
#include <unordered_map>
#include <vector>

#include "runtime/memory/region.hpp"

namespace jitccl {

/// Where a caller's range lies in a registered buffer, in terms that are the same on every rank.
struct RegisteredSlice {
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
  BufferTable(Sharing sharing, MemoryUse use);

  /// That of the memory that it allocates.
  [[nodiscard]] MemoryUse use() const { return use_; }

  Buffer allocate(std::size_t bytes);
  /// Holds `data` until it is reclaimed.
  Buffer add(const Memory& data, std::size_t bytes);
  void reclaim();
  /// These two are for jitccl's own use for a short time. They never synchronize the device, which
  /// would break a capture. So every rank must have waited for its kernels before it gives back.
  std::byte* borrow(std::size_t bytes);
  void give_back(const std::byte* borrowed);

  /// Finds a range that lies in one buffer and starts on a whole pack on every rank. Of several
  /// such buffers it gives the oldest, as ages are the same on all ranks and addresses are not.
  [[nodiscard]] RegisteredSlice find(const void* data, std::size_t bytes) const;

  [[nodiscard]] std::vector<Memory> own_memory() const;
  void unmap_peers();
  void clear();

 private:
  struct Entry {
    std::uint64_t id;
    Region region;
    std::weak_ptr<void> in_use;
    int dropped_by = 0;  ///< The number of ranks that have said so.
  };
  struct Dropped;
  struct Lease;

  Buffer keep(Region region, std::size_t bytes);
  void list(Entry entry);
  Entry unlist(std::uint64_t id);
  /// Collective.
  void free(std::vector<Entry> unused, bool waits_for_device);
  /// Collective: removes and returns the entries that all ranks have dropped.
  std::vector<Entry> take_unused();
  /// The keys of `cells_` under which an entry is listed.
  [[nodiscard]] std::vector<std::uint64_t> cells_of(const Entry& entry) const;

  Sharing sharing_;
  MemoryUse use_;
  bootstrap::Group& group_;
  std::map<std::uint64_t, Entry> entries_;  ///< By id.
  /// A buffer of level L has at most 2^L bytes, so it touches one or two of the aligned cells of
  /// that size. Each lists its buffers, oldest first. So a search looks at one cell for each level
  /// in use, however many buffers there are.
  std::unordered_map<std::uint64_t, std::vector<const Entry*>> cells_;
  std::uint64_t levels_ = 0;  ///< Bit L is set once level L has been used.
  std::shared_ptr<Dropped> dropped_;
  std::uint64_t last_id_ = 0;
  bool has_warned_ = false;
};

}  // namespace jitccl
