#pragma once

// The one place that reads environment variables.

#include <chrono>
#include <filesystem>
#include <jitccl/log.hpp>
#include <jitccl/types.hpp>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "jit/jit.hpp"

namespace jitccl {

/// Names a job that its launcher does not.
inline constexpr const char* kJobVariable = "JITCCL_JOB";
inline constexpr std::size_t kMinWorkspaceBytes = std::size_t{2} << 20;
inline constexpr std::size_t kMaxWorkspaceBytes = std::size_t{4} << 30;

struct TuningFile {
  std::optional<std::filesystem::path> path;  ///< Empty if it is switched off, or there is no home.
  bool is_named = false;                      ///< Then it must exist; the default one need not.
  bool is_off = false;
};

struct Settings {
  /// JITCCL_CACHE_*, JITCCL_NO_COMPILE, JITCCL_NVRTC, JITCCL_HIPRTC, JITCCL_CLANG, JITCCL_CXX
  jit::Config jit;
  std::optional<std::filesystem::path> record;                   ///< JITCCL_RECORD
  std::chrono::milliseconds timeout = std::chrono::minutes(10);  ///< JITCCL_TIMEOUT
  LogLevel log_level = LogLevel::warning;                        ///< JITCCL_LOG
  std::size_t workspace_bytes = std::size_t{64} << 20;           ///< JITCCL_WORKSPACE_SIZE
  Transport transport = Transport::automatic;                    ///< JITCCL_TRANSPORT
  std::string device = "auto";                                   ///< JITCCL_DEVICE
  std::optional<std::filesystem::path> cuda_driver;              ///< JITCCL_CUDA_DRIVER
  std::optional<std::filesystem::path> nvml;                     ///< JITCCL_NVML
  std::optional<std::filesystem::path> hip_runtime;              ///< JITCCL_HIP_RUNTIME
  std::optional<std::filesystem::path> nccl;                     ///< JITCCL_NCCL
  std::optional<std::filesystem::path> nvshmem;                  ///< JITCCL_NVSHMEM
  std::string node;                                              ///< JITCCL_NODE
  std::string nccl_host;                                         ///< NCCL_HOSTID
  std::uint64_t sim_seed = 1;                                    ///< JITCCL_SIM_SEED
  TuningFile tuning;                                             ///< JITCCL_TUNING_FILE
  bool has_uncached_buffers = false;                             ///< JITCCL_UNCACHED_BUFFERS
  bool trace = false;
  int max_blocks = std::numeric_limits<int>::max();
};

/// What the variables say, and all that is wrong with them.
struct Environment {
  Settings settings;                  ///< With the default in place of each refused value.
  std::vector<std::string> refusals;  ///< Each names its variable.
  std::vector<std::string> unknown;   ///< Variables that start with JITCCL_ and mean nothing.

  /// Throws the first refusal, as an Error{invalid_argument}.
  void require_valid() const;
};

/// A variable's value; an empty one counts as unset.
std::optional<std::string> environment_variable(const char* name);
/// Has later settings look for libraries there too, as JITCCL_LIBRARY_PATH would.
void add_library_folders(const std::vector<std::filesystem::path>& folders);

/// Reads the variables as they are now. Throws Error{invalid_argument}, naming a bad one.
Settings read_settings();
/// Throws Error{invalid_argument} for a setting that is out of range.
void check_settings(const Settings& settings);
/// Does both for a program that has no Options, and throws nothing for a bad variable.
Environment survey_environment();
/// An absolute path, so that it means the same after the program changes its working folder.
std::filesystem::path parse_place(std::string_view text, std::string_view variable);

/// Reads a path, or "off". `what` names the setting in an error.
TuningFile parse_tuning_file(std::string_view text, std::string_view what);

}  // namespace jitccl
