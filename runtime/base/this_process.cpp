#include "runtime/base/this_process.hpp"

#include <pthread.h>

#include <atomic>
#include <random>

namespace jitccl {
namespace {

std::atomic<std::uint64_t> token = 0;  ///< Zero until it is drawn.

}  // namespace

std::uint64_t process_token() {
  std::uint64_t known = token.load(std::memory_order_relaxed);
  if (known != 0) return known;
  [[maybe_unused]] static const int kHooked = ::pthread_atfork(nullptr, nullptr, [] { token = 0; });
  std::random_device random;
  const std::uint64_t drawn = std::uint64_t{random()} << 32 | random() | 1;
  return token.compare_exchange_strong(known, drawn) ? drawn : known;
}

}  // namespace jitccl
