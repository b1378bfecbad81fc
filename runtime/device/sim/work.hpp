#pragma once

#include <functional>
#include <jitccl/error.hpp>
#include <optional>
#include <thread>

#include "runtime/device/sim/address_space.hpp"
#include "runtime/device/sim/module.hpp"
#include "runtime/device/sim/weak_memory.hpp"

namespace jitccl::sim {

inline constexpr int kMultiprocessors = 3;
inline constexpr int kThreadsPerMultiprocessor = 2048;

/// The host's side of one open device, which is usually one rank.
struct Host {
  int gpu = 0;
  u64 seed = 0;
  bool overlaps_kernels = false;  ///< A kernel may start before its stream's previous one ends.
  u64 launches = 0;
  std::thread::id thread;   ///< The last to use the device.
  bool takes_part = false;  ///< It has a workspace, or has launched a kernel.
  bool is_absent = false;   ///< The machine has given up waiting for it, until its next call.
  std::optional<Error> failure;
};

struct Work;
using Works = std::vector<std::shared_ptr<Work>>;

/// One thing that was put on a stream: a kernel, or else an `action`.
struct Work {
  std::shared_ptr<Host> host;
  std::function<void()> action;
  std::shared_ptr<Entry> entry;
  u32 blocks = 0;
  u32 threads = 0;
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  std::vector<Line> args;
  std::vector<Extent> buffers;
  bool may_start_early = false;
  Works after;  ///< What it follows, on its stream or through an event.

  Mappings mappings;
  u64 number = 0;  ///< Among its host's launches.
  View view;       ///< What it is sure to see; once it has ended, what it hands on.
  bool started = false;
  bool admits_next = false;
  bool ended = false;
  bool done = false;  ///< It has ended, and so has all that it follows.
};

}  // namespace jitccl::sim
