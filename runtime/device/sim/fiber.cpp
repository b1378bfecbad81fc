#include "runtime/device/sim/fiber.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "jit/files.hpp"
#include "runtime/device/sim/context.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace jitccl::sim {
namespace {

context::fcontext_t scheduler = nullptr;

void start(context::transfer_t caller) {
  scheduler = caller.fctx;
  (*static_cast<Fiber::Body*>(caller.data))();
  context::jump_fcontext(scheduler, nullptr);
}

}  // namespace

Stack::Stack() {
  void* const mapped =
      ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) jit::throw_system_error("map the simulator's stack", errno);
  memory_ = {static_cast<std::byte*>(mapped), [](void* bottom) { ::munmap(bottom, kBytes); }};
  if (::mprotect(mapped, ::sysconf(_SC_PAGESIZE), PROT_NONE) != 0) {
    jit::throw_system_error("guard the simulator's stack", errno);
  }
}

bool Fiber::resume(Stack& stack, Body body) {
  context::fcontext_t self = nullptr;
  if (frames_.empty()) {
    self = context::make_fcontext(stack.top(), Stack::kBytes, start);
  } else {
    self = std::memcpy(stack.top() - frames_.size(), frames_.data(), frames_.size());
  }
  const context::transfer_t stopped = context::jump_fcontext(self, static_cast<void*>(&body));
  auto* const lowest = static_cast<std::byte*>(stopped.fctx);
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(lowest, stack.top() - lowest);
#endif
  if (stopped.data == nullptr) return true;
  frames_.assign(lowest, stack.top());
  return false;
}

void Fiber::suspend() {
  scheduler = context::jump_fcontext(scheduler, static_cast<void*>(&scheduler)).fctx;
}

}  // namespace jitccl::sim
