#pragma once

#include <cstdint>

namespace jitccl {

/// Tells this process from all others. A process id would not: those of two containers can be
/// equal. A forked child gets a new one. It makes no system call after the first time.
std::uint64_t process_token();

/// Remembers the process that made an object. A forked child has a copy of the object, but neither
/// its threads nor its GPU, and shares its sockets and shared memory with the parent.
class Birthplace {
 public:
  [[nodiscard]] bool is_here() const { return token_ == process_token(); }

 private:
  std::uint64_t token_ = process_token();
};

}  // namespace jitccl
