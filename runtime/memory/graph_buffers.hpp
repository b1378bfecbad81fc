#pragma once

#include <list>
#include <map>
#include <thread>

#include "runtime/memory/buffer_table.hpp"

namespace jitccl {

/// Lets a captured call reach its peers' plain buffers as if they were registered. A graph's
/// addresses are fixed, so the ranks trade them while they capture it, and map what they lack.
///
/// A mapping is found again by the id of its allocation, never by an address, and belongs to the
/// graphs that use it. Unmapping memory that came by IPC handle waits for the device, and holds up
/// every launch meanwhile. So that is put off until the program itself has waited in this way.
class GraphBuffers {
 public:
  /// An extent of no bytes is left out.
  using Buffers = std::array<Extent, 2>;
  struct Shared {
    std::array<RegisteredSlice, 2> slices;  ///< They are valid until the next call.
    bool is_in_place;                       ///< Some rank has said so.
  };

  explicit GraphBuffers(Sharing sharing);
  GraphBuffers(const GraphBuffers&) = delete;
  GraphBuffers& operator=(const GraphBuffers&) = delete;
  ~GraphBuffers();

  /// Collective, for a stream that is in `capture`. `position` counts the communicator's launches.
  /// All ranks get nothing if one cannot share its buffers, or is not soon at the same call.
  std::optional<Shared> share(const Buffers& buffers, bool is_in_place, Stream stream,
                              std::uint64_t capture, std::uint64_t position);
  /// Unmaps what no graph uses any more. It may wait for the device.
  void reclaim();
  /// Unmaps all.
  void clear();

 private:
  struct Offer;
  struct Lease;
  struct Leases;
  /// A peer, and the ids of its allocations.
  using Key = std::pair<int, std::vector<std::uint64_t>>;

  Shared trade(const Buffers& buffers, bool is_in_place, Stream stream, std::uint64_t capture);
  void start_lease(Stream stream, std::uint64_t capture);
  [[nodiscard]] Offer offer_of(const Buffers& buffers, bool is_in_place) const;
  /// Fills in the regions from what is within reach or mapped already. Returns whether that is all.
  bool find_peers(std::span<const Offer> offers);
  /// Collective: maps the peers' memory that the regions still lack.
  void map_peers(std::span<const Offer> offers, std::size_t buffer);
  void unmap_when_free(const std::stop_token& stop);

  Sharing sharing_;
  bootstrap::Group& group_;
  std::array<Region, 2> regions_;
  std::map<Key, std::weak_ptr<std::byte>> mappings_;
  std::shared_ptr<Leases> leases_;
  Lease* lease_ = nullptr;  ///< That of the capture under way.
  std::uint64_t capture_ = 0;
  std::uint64_t missed_capture_ = 0;  ///< A peer has failed to come in this one.
  bool has_warned_ = false;
  std::mutex unmapping_;  ///< Its holder has the unused leases.
  std::jthread unmapper_;
};

}  // namespace jitccl
