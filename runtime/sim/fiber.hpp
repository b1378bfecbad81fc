#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace jitccl::sim {

/// Stacks for tens of thousands of fibers. A guard page each would use up the mappings that Linux
/// allows a process, so a fiber checks its own depth instead.
class Stacks {
 public:
  static constexpr std::size_t kBytes = 64 << 10;

  /// Returns the lowest address.
  std::byte* take();
  void give_back(std::byte* stack) { free_.push_back(stack); }

 private:
  std::vector<std::shared_ptr<void>> slabs_;
  std::vector<std::byte*> free_;
};

/// A function on a stack of its own. Dropping one that has not returned destroys nothing on it,
/// which suits kernels: they own nothing, and cannot be unwound.
class Fiber {
 public:
  using Body = void (*)();

  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber() { release(); }

  /// Runs until it suspends or returns. The first call starts `body`.
  void resume(Stacks& stacks, Body body);
  [[nodiscard]] bool has_returned() const { return body_ != nullptr && stack_ == nullptr; }

  // From within the fiber.
  void suspend();
  [[nodiscard]] bool is_too_deep() const {
    return static_cast<std::byte*>(__builtin_frame_address(0)) < stack_ + kReserve;
  }

 private:
  static constexpr std::size_t kReserve = 8 << 10;  ///< For the simulator's own frames.

  void release();

  Body body_ = nullptr;
  Stacks* stacks_ = nullptr;
  std::byte* stack_ = nullptr;
  void* other_side_ = nullptr;  ///< The context that is not running: the fiber's, or its caller's.
};

}  // namespace jitccl::sim
