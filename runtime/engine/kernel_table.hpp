#pragma once

#include <deque>
#include <jitccl/counters.hpp>
#include <stdexcept>

#include "jit/jit.hpp"
#include "runtime/base/environment.hpp"
#include "runtime/bootstrap/group.hpp"
#include "runtime/device/device.hpp"
#include "runtime/dispatch/operation.hpp"
#include "runtime/timeline/timeline.hpp"

namespace jitccl {

struct Kernel {
  Specialization specialization;
  std::uint64_t id = 0;  ///< Every rank gives a kernel the same id.
  Function entry;
  Function gate;
  Function compare;     ///< Only where the ranks' tensors must be the same.
  Function short_form;  ///< Only a module with AlgorithmRow::has_short_form has it.
  // Only a module with Signature::has_helpers has the next four.
  Function call_check;
  Function poison;
  Function reduce_parts;
  Function copy_words;
  Function batch;  ///< Only a module with AlgorithmRow::has_batch has it.
  std::size_t shared_bytes = 0;
};

/// All ranks throw this in place of a first use, where their caller has asked for it. The call has
/// counted, and may be made again.
struct LoadDeferred : std::runtime_error {
  LoadDeferred() : std::runtime_error("the call has to load a kernel") {}
};

/// The kernels that a communicator has loaded.
class KernelTable {
 public:
  KernelTable(bootstrap::Group& group, Device& device, const Settings& settings,
              Timeline* timeline);

  /// Collective at the first use of a kernel, and a short search after that.
  const Kernel& get(const Specialization& specialization);
  /// As `get`, but gives null on all ranks if one can neither find nor compile the kernel.
  const Kernel* get_if_available(const Specialization& specialization);
  [[nodiscard]] bool has(const Specialization& specialization) const;
  /// Loads a kernel that waits for no peer, without the other ranks. They must not share a context.
  const Kernel& get_alone(const Specialization& specialization);
  /// Gets a kernel of send and receive, for which only the ranks `to` and `from` take part. Each
  /// may be negative for none.
  const Kernel& get_for_links(Algorithm algorithm, int to, int from);
  /// Gets the module with the kernel for batches, and loads it without the other ranks if need be.
  const Kernel& get_for_batches();
  [[nodiscard]] bool has_link_kernels() const { return !link_kernels_.empty(); }
  /// Collective: loads the kernels of send and receive for all pairs of ranks, unless it has.
  void prepare_links();

  /// Has `get` throw LoadDeferred for a new kernel.
  void defer_loads(bool defers) { defers_loads_ = defers; }

  [[nodiscard]] Counters counters();
  void clear() {
    kernels_.clear();
    own_kernels_.clear();
    link_kernels_.clear();
  }

 private:
  [[nodiscard]] jit::KernelSpec spec_of(const Specialization& specialization) const;
  Kernel load(const jit::KernelSpec& spec, const Specialization& specialization);
  void load_link_kernels();
  void load_with_link_peers(int to, int from);
  void agree_on(const jit::KernelSpec& spec);
  jit::Binary fetch(const jit::KernelSpec& spec, const Specialization& specialization);

  bootstrap::Group& group_;
  Device& device_;
  std::shared_ptr<jit::Jit> jit_;  ///< A compile that was abandoned keeps it alive.
  std::optional<std::filesystem::path> record_;
  Timeline* timeline_;  ///< Null unless kernels are traced.
  std::deque<Kernel> kernels_;
  std::deque<Kernel> own_kernels_;  ///< This rank loaded them alone, so peers may not have them.
  std::vector<Kernel> link_kernels_;
  // The peers known to have loaded theirs, for each direction.
  bootstrap::RankMask receivers_ready_ = 0;
  bootstrap::RankMask senders_ready_ = 0;
  bool are_links_prepared_ = false;
  bool defers_loads_ = false;
};

}  // namespace jitccl
