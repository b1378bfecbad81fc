#pragma once

#include "tools/harness/batch.hpp"

namespace jitccl::harness {

/// Collective: loads a kernel that is no operation. `source` defines jitccl::`name`, a function of
/// a jitccl::`args_type`, and may include the templates.
Function load_own_kernel(Rank& rank, std::string_view source, const std::string& name,
                         const std::string& args_type, int max_threads);

/// Stands for a model's other layers: an ordinary kernel that reads a call's output, and rewrites
/// its input with the values that it has. Making one is collective.
class KernelBetween {
 public:
  explicit KernelBetween(Rank& rank);

  void enqueue(const Batch& batch, std::size_t call) const;

 private:
  Rank& rank_;
  Function kernel_;
};

}  // namespace jitccl::harness
