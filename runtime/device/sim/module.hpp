#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/unique_fd.hpp"
#include "templates/abi.cuh"
#include "templates/arch/sim_abi.cuh"

namespace jitccl::sim {

/// One block's shared memory, while another block's is in the module.
using SharedCopy = std::vector<char>;

/// A shared object of kernels. All ranks of a process use one copy.
class LoadedModule {
 public:
  static std::shared_ptr<LoadedModule> load(std::string_view image);
  explicit LoadedModule(std::string_view image);

  [[nodiscard]] void* symbol(const std::string& name) const;
  /// Gives the module's shared variables the values of `copy`; at first, those are poison.
  void swap_in(SharedCopy& copy);
  void forget(const SharedCopy& copy);

 private:
  UniqueFd file_;  ///< Stays open, because the loader tells objects apart by their paths.
  std::shared_ptr<void> handle_;
  std::span<char> shared_;
  SharedCopy* resident_ = nullptr;
};

/// What a Function of the simulator points to.
struct Entry : std::enable_shared_from_this<Entry> {
  Entry(std::shared_ptr<LoadedModule> owner, const std::string& symbol);

  std::shared_ptr<LoadedModule> module;
  std::string name;
  void (*run)(const void* args);
};

/// The primitives. They act for the thread that is running.
Hooks& hooks();

}  // namespace jitccl::sim
