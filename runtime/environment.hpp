#pragma once

// The one place that reads environment variables.

#include <chrono>
#include <filesystem>
#include <jitccl/log.hpp>
#include <jitccl/types.hpp>
#include <limits>
#include <optional>
#include <string>

#include "jit/jit.hpp"

namespace jitccl {

struct Settings {
  /// JITCCL_CACHE_*, JITCCL_NO_COMPILE, JITCCL_NVRTC, JITCCL_HIPRTC, JITCCL_CLANG, JITCCL_CXX
  jit::Config jit;
  std::optional<std::filesystem::path> record;                   ///< JITCCL_RECORD
  std::chrono::milliseconds timeout = std::chrono::seconds(60);  ///< JITCCL_TIMEOUT
  std::optional<LogLevel> log_level;                             ///< JITCCL_LOG
  std::size_t workspace_bytes = std::size_t{64} << 20;           ///< JITCCL_WORKSPACE_SIZE
  Transport transport = Transport::automatic;                    ///< JITCCL_TRANSPORT
  std::string device = "auto";                                   ///< JITCCL_DEVICE
  std::optional<std::filesystem::path> cuda_driver;              ///< JITCCL_CUDA_DRIVER
  std::optional<std::filesystem::path> hip_runtime;              ///< JITCCL_HIP_RUNTIME
  std::uint64_t sim_seed = 1;                                    ///< JITCCL_SIM_SEED
  int max_blocks = std::numeric_limits<int>::max();
};

/// A variable's value; an empty one counts as unset.
std::optional<std::string> environment_variable(const char* name);
/// Reads the variables as they are now. Throws Error{invalid_argument}, naming a bad one.
Settings read_settings();

}  // namespace jitccl
