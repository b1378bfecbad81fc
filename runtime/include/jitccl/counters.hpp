#pragma once

#include <cstdint>

namespace jitccl {

/// What a communicator's rank has done to get its kernels.
struct Counters {
  std::uint64_t compiles = 0;
  std::uint64_t cache_hits = 0;
  std::uint64_t damaged_entries = 0;
  std::uint64_t failed_stores = 0;
};

}  // namespace jitccl
