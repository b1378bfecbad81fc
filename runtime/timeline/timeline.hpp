#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "runtime/dispatch/operation.hpp"
#include "runtime/memory/buffer_table.hpp"
#include "templates/timeline_abi.cuh"

namespace jitccl {

/// What one rank records while its communicator traces.
class Timeline {
 public:
  /// It counts from the host's start, so all processes of a node share it.
  using Clock = std::chrono::steady_clock;

  /// How a kernel came to be loaded. It is sent as it is.
  struct Arrival {
    std::array<char, 256> name;
    u32 trace;
    bool is_gemm;
    bool is_of_all_ranks;
    bool compiled;
    Clock::time_point started;
    Clock::time_point fetched;
    Clock::time_point loaded;
  };

  /// Collective.
  Timeline(bootstrap::Group& group, Device& device, BufferTable& buffers);

  /// Any rank's, as this one reaches it.
  [[nodiscard]] TimelineMemory* memory(int rank) const {
    return reinterpret_cast<TimelineMemory*>(window_.base[rank]);
  }
  /// Enqueues the emptying of this rank's.
  void drop_intervals(Stream stream);
  /// For a kernel that has just been loaded.
  void note_kernel(const Operation& op, const jit::KernelSpec& spec, bool compiled,
                   Clock::time_point started, Clock::time_point fetched);

  std::vector<Arrival> arrivals;
  Clock::time_point written_until{};

 private:
  Device& device_;
  Buffer buffer_;
  Window window_;
};

}  // namespace jitccl
