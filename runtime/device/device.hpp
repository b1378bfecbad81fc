#pragma once

// What the runtime needs of a back end.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <jitccl/types.hpp>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/unique_fd.hpp"
#include "jit/target.hpp"
#include "runtime/device/links.hpp"

namespace jitccl {

struct DeviceInfo {
  std::string backend;  ///< "cuda"
  std::string name;
  jit::Target target;
  std::array<char, 16> uuid{};  ///< Every process sees the same one.
  int index = 0;
  int multiprocessors = 0;
  int usable_multiprocessors = 0;  ///< Fewer if the context is a partition of the device.
  bool is_time_sliced = false;  ///< Processes take turns on it, and each has all of it meanwhile.
  std::uint64_t clock_ticks_per_ms = 0;
  bool prefers_vmm = false;
  /// It was taken for being the current device, but it is device 0 of several, as after no choice.
  bool may_be_unchosen = false;
  int cuda_version = 0;  ///< The driver's, as 12080 for 12.8. It is zero with any other back end.
  PciAddress address{};
  /// Asks the system how this GPU reaches others, which takes a while. It is empty if there is no
  /// way to.
  std::function<std::vector<LinkKind>(std::span<const PciAddress> peers)> links_to{};
};

/// Owns an allocation, or a mapping of a peer's.
using Memory = std::shared_ptr<std::byte>;

enum class MemoryUse {
  data,
  signals,  ///< Polled while peers write it, so no cache may hide their stores.
};

/// Tells another process how to map a range of device memory. It is sent as it is.
struct MemoryHandle {
  Transport transport = Transport::ipc;
  std::uint64_t allocation_bytes = 0;
  std::uint64_t offset = 0;  ///< Where the range starts in its allocation.
  std::array<char, 64> ipc{};
};

struct ExportedMemory {
  MemoryHandle handle;
  UniqueFd fd;  ///< For Transport::vmm.
};

/// One allocation of the driver's, or one mapping of its VMM calls.
struct AllocationRange {
  std::byte* base = nullptr;
  std::size_t bytes = 0;
  std::uint64_t id = 0;  ///< No other allocation of this process has it, before or after.
  Transport transport = Transport::ipc;
  /// It is VMM memory in a larger range of addresses, as PyTorch's expandable segments are.
  bool is_expandable = false;
};

/// An entry point of a loaded module, which it keeps loaded.
using Function = std::shared_ptr<void>;

/// A buffer of the caller's.
struct Extent {
  const void* data = nullptr;
  std::size_t bytes = 0;
};

struct Launch {
  void* function = nullptr;
  int blocks = 1;
  int threads = 1;
  std::span<const std::byte> args;
  Stream stream = nullptr;
  /// All of the caller's memory that the kernel may access. Only the simulator looks at it.
  std::span<const Extent> buffers{};
  std::size_t shared_bytes = 0;  ///< Where the launch sets them, as on NVIDIA.
  int cluster = 1;
  bool may_start_early = true;  ///< The kernel itself awaits the one before it.
};

/// A dense matrix that a kernel copies in boxes of 128 bytes by `box_rows`.
struct Matrix {
  const void* data;
  std::size_t rows;
  std::size_t row_bytes;
  int box_rows;
  int slabs = 1;  ///< A box is this many of those, side by side. They must divide a row if several.
};

/// `rows` runs of `bytes`, whose starts lie a pitch apart.
struct RowCopy {
  void* to;
  std::size_t to_pitch;
  const void* from;
  std::size_t from_pitch;
  std::size_t bytes;
  std::size_t rows;
};

/// A stream of jitccl's own, with graphs and timing.
class Queue {
 public:
  /// Enqueues the captured work on its queue.
  using Replay = std::function<void()>;

  virtual ~Queue() = default;
  [[nodiscard]] virtual Stream stream() const = 0;
  /// Makes this stream wait for what `earlier` holds now.
  virtual void follow(Stream earlier) = 0;
  /// Makes `later` wait for what this stream holds now.
  virtual void lead(Stream later) = 0;
  /// Records what `enqueue` puts on the stream, without running it.
  virtual Replay capture(const std::function<void()>& enqueue) = 0;
  /// Enqueues a time stamp, and returns its number.
  virtual std::size_t stamp() = 0;
  /// Microseconds between two stamps that the stream has passed.
  virtual double elapsed_us(std::size_t from, std::size_t to) = 0;
};

/// One rank's handle on one GPU. Every method leaves the caller's current context as it was, and
/// what a method returns keeps the device open.
class Device {
 public:
  virtual ~Device() = default;
  [[nodiscard]] virtual const DeviceInfo& info() const = 0;

  /// Memory that peers can map by `transport`.
  virtual Memory allocate(std::size_t bytes, Transport transport, MemoryUse use) = 0;
  /// Host memory that kernels reach at the same address.
  virtual Memory allocate_host(std::size_t bytes) = 0;
  /// Throws if peers cannot map this kind of memory.
  virtual ExportedMemory export_memory(void* data, std::size_t bytes) = 0;
  /// Maps what another process exported, or what any rank exported as a file descriptor.
  virtual Memory import_memory(const MemoryHandle& handle, int fd) = 0;
  /// Maps whole allocations of VMM memory, one after the other.
  virtual Memory import_side_by_side(std::span<const ExportedMemory> parts) = 0;
  // The next three take a whole allocation or mapping of Transport::vmm, which keeps its addresses.
  /// Leaves nothing behind the addresses. The memory is free once no rank maps it.
  virtual void unmap(const Memory& memory) = 0;
  virtual void map_new(const Memory& unmapped, MemoryUse use) = 0;
  virtual void map_imported(const Memory& unmapped, int fd) = 0;
  /// Throws for an address that is no device memory.
  virtual AllocationRange allocation_of(const void* address) = 0;
  /// Lets kernels reach the Transport::ipc memory of another device of this process.
  virtual void enable_access_to(Device& peer) = 0;

  /// Enqueues a copy between any two addresses, of host or device.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  /// Enqueues a copy of rows of device memory.
  virtual void copy_rows(const RowCopy& what, Stream stream) {
    for (std::size_t row = 0; row < what.rows; ++row) {
      copy(static_cast<std::byte*>(what.to) + row * what.to_pitch,
           static_cast<const std::byte*>(what.from) + row * what.from_pitch, what.bytes, stream);
    }
  }
  virtual void fill(void* to, std::uint32_t word, std::size_t words, Stream stream) = 0;

  /// Loads machine code, unless a GPU's context has it already. Loading waits for every kernel that
  /// is running in the context.
  virtual std::vector<Function> load(std::string_view image,
                                     std::span<const std::string> entry_points) = 0;
  /// Lets launches of a function have this much shared memory.
  virtual void allow_shared_memory(void* /*function*/, std::size_t /*bytes*/) {}
  /// Fills in a TensorMap, if the family has TMA.
  virtual void describe(void* /*map*/, const Matrix& /*matrix*/) {}
  virtual void launch(const Launch& launch) = 0;

  /// Identifies the graph capture that the stream is in; zero if it is in none.
  virtual std::uint64_t capture_id(Stream stream) = 0;
  /// Holds `token` until the graph that `stream` is capturing, and all that is made of it, have
  /// been destroyed and have ended. Its destructor must not call the device. Throws if it cannot.
  virtual void keep_with_graph(Stream stream, std::shared_ptr<void> token) = 0;
  /// Makes `later` wait for what `earlier` holds now.
  virtual void order(Stream earlier, Stream later) = 0;
  virtual void synchronize(Stream stream) = 0;
  virtual void synchronize_all() = 0;
  virtual std::unique_ptr<Queue> make_queue() = 0;
  /// A queue whose kernels get free multiprocessors before those of other streams.
  virtual std::unique_ptr<Queue> make_urgent_queue() { return make_queue(); }

  /// Lets this thread wait for the device and free memory while a graph is captured, for as long as
  /// the result is kept.
  [[nodiscard]] virtual std::shared_ptr<void> ignore_captures() { return nullptr; }

  /// Runs `work` with the device current, for a library that goes by the current device.
  virtual void while_current(const std::function<void()>& work) { work(); }
};

}  // namespace jitccl
