#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

namespace jitccl {

/// Makes the threads that share a GPU take turns at their first launch on a stream. When two make
/// it at once, NVIDIA's driver (seen in 580) can hold one thread's kernel behind the other's
/// second, so ranks would wait for each other until the deadline.
class FirstLaunches {
 public:
  explicit FirstLaunches(int gpu) : mutex_(mutex_of(gpu)) {}

  /// Hold the result over the launch. It locks only if the last launch was on another stream.
  /// `stream_id` is the driver's: a new stream may have a destroyed one's handle, but never its id.
  [[nodiscard]] std::unique_lock<std::timed_mutex> take(std::uint64_t stream_id) {
    if (latest_.load(std::memory_order_relaxed) == stream_id) return {};
    latest_.store(stream_id, std::memory_order_relaxed);
    // The holder may be stuck at a full queue, behind a kernel that waits for this launch.
    return {mutex_, std::chrono::system_clock::now() + std::chrono::milliseconds(100)};
  }

 private:
  static std::timed_mutex& mutex_of(int gpu) {
    static std::array<std::timed_mutex, 64> mutexes;
    return mutexes[gpu % mutexes.size()];
  }

  std::timed_mutex& mutex_;
  std::atomic<std::uint64_t> latest_ = UINT64_MAX;
};

}  // namespace jitccl
