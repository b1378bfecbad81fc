#pragma once

#include <deque>
#include <jitccl/counters.hpp>

#include "jit/jit.hpp"
#include "runtime/bootstrap/group.hpp"
#include "runtime/device/device.hpp"
#include "runtime/environment.hpp"
#include "runtime/ops/operation.hpp"

namespace jitccl {

struct Kernel {
  Specialization specialization;
  std::uint64_t id = 0;  ///< The same on every rank.
  Function entry;
  Function gate;
};

/// The kernels that a communicator has loaded. Every rank holds the same ones.
class KernelTable {
 public:
  KernelTable(bootstrap::Group& group, Device& device, const Settings& settings)
      : group_(group), device_(device), jit_(settings.jit), record_(settings.record) {}

  /// Collective at the first use of a specialisation, and a short search after that.
  const Kernel& get(const Specialization& specialization) {
    for (const Kernel& kernel : kernels_) {
      if (kernel.specialization == specialization) return kernel;
    }
    return load(specialization);
  }

  [[nodiscard]] Counters counters();
  void clear() { kernels_.clear(); }

 private:
  const Kernel& load(const Specialization& specialization);
  void agree_on(const jit::KernelSpec& spec);
  jit::Binary fetch(const jit::KernelSpec& spec, const Specialization& specialization);

  bootstrap::Group& group_;
  Device& device_;
  jit::Jit jit_;
  std::optional<std::filesystem::path> record_;
  std::deque<Kernel> kernels_;
};

}  // namespace jitccl
