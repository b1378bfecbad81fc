#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace jitccl::sim {

/// The one stack that all fibers run on. A kernel thread uses a few hundred bytes of it, and
/// copying those costs far less than the cache and TLB misses of a stack each.
class Stack {
 public:
  static constexpr std::size_t kBytes = 256 << 10;

  Stack();

  [[nodiscard]] std::byte* top() const { return memory_.get() + kBytes; }
  /// From within a fiber. The lower half is kept for reporting this.
  [[nodiscard]] bool is_too_deep() const {
    return static_cast<std::byte*>(__builtin_frame_address(0)) < top() - kBytes / 2;
  }

 private:
  std::shared_ptr<std::byte> memory_;
};

/// A function that can be suspended. No other may point into its frames meanwhile. Dropping one
/// that has not returned destroys nothing, which suits kernels: they own nothing.
class Fiber {
 public:
  using Body = void (*)();

  /// Runs until it suspends or returns, and says whether it returned. The first call starts `body`.
  bool resume(Stack& stack, Body body);
  /// From within the fiber.
  static void suspend();

 private:
  std::vector<std::byte> frames_;  ///< The top of the stack, while it is suspended.
};

}  // namespace jitccl::sim
