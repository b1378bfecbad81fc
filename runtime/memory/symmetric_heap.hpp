#pragma once

#include <optional>

#include "jit/shared_library.hpp"
#include "runtime/base/environment.hpp"
#include "runtime/bootstrap/group.hpp"
#include "runtime/device/device.hpp"

namespace jitccl {

jit::LibrarySearch nvshmem_search(const Settings& settings);

/// One rank's use of NVSHMEM's heap. A process has one NVSHMEM, which its communicators share.
///
/// NVSHMEM's steps are collective and have no deadline. So the ranks meet before each, and it runs
/// on a thread that can be left behind.
class SymmetricHeap {
 public:
  /// Tells a peer where some memory lies.
  struct Address {
    int pe;
    std::ptrdiff_t offset;
  };

  /// Collective: joins the NVSHMEM that is running, or starts one of the group's ranks.
  SymmetricHeap(bootstrap::Group& group, std::shared_ptr<Device> device, const Settings& settings,
                int ranks_in_process);

  /// Collective. Dropping the memory only marks it for `collect`.
  Memory allocate(std::size_t bytes);
  /// Collective: frees what all ranks have dropped, of earlier communicators too.
  void collect();
  /// Collective: collects, and ends an NVSHMEM that jitccl started if nothing of its heap is in
  /// use.
  void leave();

  /// Empty unless the range lies in the heap.
  [[nodiscard]] std::optional<Address> locate(const std::byte* data, std::size_t bytes) const;
  /// Throws if this rank cannot map that peer.
  [[nodiscard]] Memory map(Address address) const;

 private:
  struct Library;

  void start();
  void run(std::string_view step, const std::function<void()>& work);

  bootstrap::Group& group_;
  std::shared_ptr<Device> device_;
  Library* library_ = nullptr;
  std::byte* origin_ = nullptr;  ///< The first allocation, from which offsets count.
};

}  // namespace jitccl
