#include "runtime/sim/fiber.hpp"

#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <cerrno>
#include <utility>

#include "jit/files.hpp"

namespace jitccl::sim {

// boost::context::fiber unwinds a stack that it drops, so this uses the switch beneath it.
namespace context = boost::context::detail;

std::byte* Stacks::take() {
  if (free_.empty()) {
    constexpr std::size_t kPerSlab = 512;
    // The odd stride spreads the stacks' tops over the sets of the CPU's cache.
    constexpr std::size_t kStride = kBytes + 17 * 64;
    constexpr std::size_t kSlabBytes = (kPerSlab + 16) * kStride;
    void* const slab = ::mmap(nullptr, kSlabBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (slab == MAP_FAILED) jit::throw_system_error("map the simulator's stacks", errno);
    slabs_.emplace_back(slab, [](void* start) { ::munmap(start, kSlabBytes); });
    ::madvise(slab, kSlabBytes, MADV_NOHUGEPAGE);  // Only a page or two of each stack is used.
    // The slab starts with spare room, so that an overflow stays in it until it is reported.
    for (std::size_t i = 1; i <= kPerSlab; ++i) {
      free_.push_back(static_cast<std::byte*>(slab) + kSlabBytes - i * kStride);
    }
  }
  std::byte* const stack = free_.back();
  free_.pop_back();
  return stack;
}

void Fiber::resume(Stacks& stacks, Body body) {
  if (body_ == nullptr) {
    stack_ = stacks.take();
    stacks_ = &stacks;
    body_ = body;
    other_side_ = context::make_fcontext(stack_ + Stacks::kBytes, Stacks::kBytes,
                                         [](context::transfer_t caller) {
                                           Fiber& self = *static_cast<Fiber*>(caller.data);
                                           self.other_side_ = caller.fctx;
                                           self.body_();
                                           context::jump_fcontext(self.other_side_, nullptr);
                                         });
  }
  const context::transfer_t fiber = context::jump_fcontext(other_side_, this);
  other_side_ = fiber.fctx;
  if (fiber.data == nullptr) release();
}

void Fiber::suspend() { other_side_ = context::jump_fcontext(other_side_, this).fctx; }

void Fiber::release() {
  if (stack_ != nullptr) stacks_->give_back(std::exchange(stack_, nullptr));
}

}  // namespace jitccl::sim
