#pragma once

// The switch between stacks. A context is the lowest address in use on the side that is not
// running, with its registers above. boost::context::fiber unwinds a stack that it drops, so this
// takes the switch beneath it. Without Boost the C library's serves, at a system call a switch.

#ifdef JITCCL_HAS_BOOST_CONTEXT

#include <boost/context/detail/fcontext.hpp>

namespace jitccl::sim {
namespace context = boost::context::detail;
}

#else

#include <ucontext.h>

#include <cstddef>

namespace jitccl::sim::context {

using fcontext_t = void*;
struct transfer_t {  // NOLINT(readability-identifier-naming): as Boost has it.
  fcontext_t fctx;
  void* data;
};

/// More than the rest of the frame in which the registers are kept.
inline constexpr std::size_t kMargin = 512;
inline transfer_t handed_over;

[[gnu::noinline]] inline transfer_t jump_fcontext(fcontext_t to, void* data) {
  ucontext_t self;
  handed_over = {reinterpret_cast<void*>(reinterpret_cast<std::size_t>(&self) - kMargin), data};
  ::swapcontext(&self, reinterpret_cast<ucontext_t*>(static_cast<std::byte*>(to) + kMargin));
  return handed_over;
}

inline fcontext_t make_fcontext(std::byte* top, std::size_t bytes, void (*start)(transfer_t)) {
  static ucontext_t fresh;
  static void (*entry)(transfer_t) = nullptr;
  entry = start;
  ::getcontext(&fresh);
  fresh.uc_stack = {.ss_sp = top - bytes, .ss_size = bytes};
  ::makecontext(&fresh, [] { entry(handed_over); }, 0);
  return reinterpret_cast<void*>(reinterpret_cast<std::size_t>(&fresh) - kMargin);
}

}  // namespace jitccl::sim::context

#endif
