#pragma once

#include <chrono>
#include <future>
#include <thread>

namespace jitccl {

/// Starts a call into a library that has no deadline of its own. Whoever stops waiting for it
/// leaves the thread behind, so `work` must own all that it uses.
template <class Work>
auto start_abandonable(Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

/// On top of the deadline, for steps that are slow with no rank at fault: starting a driver or a
/// library, and another node's compile.
inline constexpr std::chrono::minutes kSlowStart{1};
/// Likewise, for a rank that has said that it is compiling.
inline constexpr std::chrono::minutes kCompileAllowance{15};

}  // namespace jitccl
