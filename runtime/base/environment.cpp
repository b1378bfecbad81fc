#include "runtime/base/environment.hpp"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <jitccl/error.hpp>
#include <mutex>
#include <sstream>
#include <utility>
#include <vector>

#include "jit/text.hpp"
#include "runtime/base/log.hpp"
#include "runtime/base/names.hpp"

namespace jitccl {
namespace {

namespace fs = std::filesystem;
using Folders = std::vector<fs::path>;

constexpr std::chrono::hours kMaxTimeout{24 * 365};

/// A folder that another program's variable names. A relative one is ignored, as the XDG rules ask,
/// and because code is loaded from these places.
std::optional<fs::path> absolute_folder(const char* variable) {
  const auto value = environment_variable(variable);
  if (!value || !fs::path(*value).is_absolute()) return std::nullopt;
  return *value;
}

/// Expands "~", which a Dockerfile, a unit file or quotes leave as it is.
fs::path expand_home(std::string_view text, std::string_view variable) {
  if (text != "~" && !text.starts_with("~/")) return text;
  const auto home = absolute_folder("HOME");
  if (!home) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}: '{}' starts with ~, but HOME names no folder", variable, text));
  }
  return home->string().append(text.substr(1));
}

std::vector<std::string> split_at_colons(std::string_view text) {
  std::vector<std::string> parts;
  std::istringstream stream{std::string(text)};
  for (std::string part; std::getline(stream, part, ':');) {
    if (!text::trim(part).empty()) parts.push_back(part);
  }
  return parts;
}

Folders parse_places(std::string_view text, std::string_view variable) {
  Folders folders;
  for (const auto& part : split_at_colons(text)) {
    folders.push_back(parse_place(text::trim(part), variable));
  }
  return folders;
}

LogLevel parse_log_level(std::string_view text, std::string_view variable) {
  using enum LogLevel;
  constexpr auto kSpellings =
      std::to_array<std::pair<std::string_view, LogLevel>>({{"off", off},
                                                            {"none", off},
                                                            {"0", off},
                                                            {"warning", warning},
                                                            {"warn", warning},
                                                            {"1", warning},
                                                            {"info", info},
                                                            {"2", info},
                                                            {"debug", debug},
                                                            {"3", debug}});
  for (const auto& [spelling, level] : kSpellings) {
    if (spelling == text::fold(text)) return level;
  }
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: unknown level '{}'; valid values: off, warning, info, debug",
                          variable, text));
}

Transport parse_transport_variable(std::string_view text, std::string_view /*variable*/) {
  return parse_transport(text);
}

bool parse_negated_flag(std::string_view text, std::string_view variable) {
  return !text::parse_flag(text, variable);
}

std::string parse_word(std::string_view text, std::string_view /*variable*/) {
  return text::fold(text);
}

std::uint64_t parse_seed(std::string_view text, std::string_view variable) {
  return text::parse_integer(text, variable, 0, std::numeric_limits<std::int64_t>::max());
}

std::string parse_name(std::string_view text, std::string_view /*variable*/) {
  return std::string(text);
}

/// Reads variables into an Environment. Those that it is asked for are the ones that jitccl knows.
struct Reader {
  /// Leaves `setting` alone if the variable is unset, blank or refused.
  template <class Setting, class Parser>
  void operator()(Setting& setting, const char* variable, Parser parse) {
    known.emplace_back(variable);
    const std::string value = environment_variable(variable).value_or("");
    if (text::trim(value).empty()) return;
    const Setting before = setting;
    try {
      setting = parse(text::trim(value), variable);
      if (checks_ranges) check_settings(found.settings);
    } catch (const Error& error) {
      setting = before;
      const std::string reason = error.what();
      found.refusals.push_back(
          reason.starts_with(variable) ? reason : fmt::format("{}: {}", variable, reason));
    }
  }

  bool checks_ranges = false;
  Environment found;
  std::vector<std::string_view> known{kJobVariable, "JITCCL_PLUGIN"};  // Python reads the second.
};

std::optional<fs::path> default_cache_directory() {
  if (const auto root = absolute_folder("XDG_CACHE_HOME")) return *root / "jitccl";
  if (const auto home = absolute_folder("HOME")) return *home / ".cache" / "jitccl";
  return std::nullopt;
}

std::optional<fs::path> default_tuning_file() {
  if (const auto root = absolute_folder("XDG_CONFIG_HOME")) return *root / "jitccl/tuning.json";
  if (const auto home = absolute_folder("HOME")) return *home / ".config/jitccl/tuning.json";
  return std::nullopt;
}

void read_cache_config(Reader& read) {
  cache::Config& cache = read.found.settings.jit.cache;
  cache.directory = default_cache_directory();
  read(cache.directory, "JITCCL_CACHE_DIR", parse_place);
  read(cache.read_only, "JITCCL_CACHE_READONLY_DIRS", parse_places);
  read(cache.max_bytes, "JITCCL_CACHE_MAX_SIZE", text::parse_size);
  read(cache.trust_group, "JITCCL_CACHE_TRUST_GROUP", text::parse_flag);
  cache.warn = [](const std::string& message) { log(LogLevel::warning, message); };
  static const auto warned_in_process = std::make_shared<cache::WarnedRoots>();
  cache.warned = warned_in_process;
}

/// Where a toolkit may be installed, and its folders of libraries and of programs.
struct Prefix {
  std::optional<fs::path> root;
  std::vector<const char*> libraries;
  std::vector<const char*> programs;
};

/// An installed library may outlive its source tree, whose path someone else could then take.
std::optional<fs::path> own_toolchain(const char* part) {
  struct stat status{};
  if (stat(JITCCL_TOOLCHAIN_DIR, &status) != 0) return std::nullopt;
  if (status.st_uid != geteuid() && status.st_uid != 0) return std::nullopt;
  return fs::path(JITCCL_TOOLCHAIN_DIR) / part;
}

std::vector<Prefix> toolkit_prefixes() {
  return {
      {absolute_folder("CUDA_HOME"), {"lib64", "lib"}, {"bin"}},
      {absolute_folder("CUDA_PATH"), {"lib64", "lib"}, {"bin"}},
      {"/usr/local/cuda", {"lib64"}, {"bin"}},
      {absolute_folder("ROCM_PATH"), {"lib"}, {"bin", "llvm/bin"}},
      {"/opt/rocm", {"lib"}, {"bin", "llvm/bin"}},
      {absolute_folder("CONDA_PREFIX"), {"lib"}, {"bin"}},
      {absolute_folder("NVSHMEM_HOME"), {"lib"}, {}},
      {own_toolchain("cuda"), {"lib"}, {"bin"}},
      {own_toolchain("rocm"), {"lib"}, {"bin", "llvm/bin"}},
  };
}

void add_folder(Folders& folders, const fs::path& folder) {
  if (folder.is_absolute() && std::ranges::count(folders, folder) == 0) folders.push_back(folder);
}

std::mutex added_mutex;
Folders added_folders;

void read_toolchain(Reader& read) {
  jit::Toolchain& toolchain = read.found.settings.jit.toolchain;
  read(toolchain.nvrtc, "JITCCL_NVRTC", expand_home);
  read(toolchain.hiprtc, "JITCCL_HIPRTC", expand_home);
  read(toolchain.clang, "JITCCL_CLANG", expand_home);
  read(toolchain.cxx, "JITCCL_CXX", expand_home);
  read(toolchain.library_folders, "JITCCL_LIBRARY_PATH", parse_places);
  {
    const std::scoped_lock lock(added_mutex);
    for (const auto& folder : added_folders) add_folder(toolchain.library_folders, folder);
  }
  for (const auto& folder : split_at_colons(environment_variable("PATH").value_or(""))) {
    add_folder(toolchain.program_folders, folder);
  }
  for (const auto& [root, libraries, programs] : toolkit_prefixes()) {
    if (!root) continue;
    for (const char* folder : libraries) add_folder(toolchain.library_folders, *root / folder);
    for (const char* folder : programs) add_folder(toolchain.program_folders, *root / folder);
  }
}

void read_all(Reader& read) {
  Settings& settings = read.found.settings;
  read_cache_config(read);
  read_toolchain(read);
  read(settings.jit.may_compile, "JITCCL_NO_COMPILE", parse_negated_flag);
  read(settings.record, "JITCCL_RECORD", parse_place);
  settings.tuning.path = default_tuning_file();
  read(settings.tuning, "JITCCL_TUNING_FILE", parse_tuning_file);
  read(settings.timeout, "JITCCL_TIMEOUT", text::parse_duration);
  read(settings.log_level, "JITCCL_LOG", parse_log_level);
  read(settings.workspace_bytes, "JITCCL_WORKSPACE_SIZE", text::parse_size);
  read(settings.transport, "JITCCL_TRANSPORT", parse_transport_variable);
  read(settings.has_uncached_buffers, "JITCCL_UNCACHED_BUFFERS", text::parse_flag);
  read(settings.device, "JITCCL_DEVICE", parse_word);
  read(settings.sim_seed, "JITCCL_SIM_SEED", parse_seed);
  read(settings.cuda_driver, "JITCCL_CUDA_DRIVER", expand_home);
  read(settings.nvml, "JITCCL_NVML", expand_home);
  read(settings.hip_runtime, "JITCCL_HIP_RUNTIME", expand_home);
  read(settings.nccl, "JITCCL_NCCL", expand_home);
  read(settings.nvshmem, "JITCCL_NVSHMEM", expand_home);
  read(settings.node, "JITCCL_NODE", parse_name);
  settings.nccl_host = environment_variable("NCCL_HOSTID").value_or("");
}

}  // namespace

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

fs::path parse_place(std::string_view text, std::string_view variable) {
  fs::path path = expand_home(text, variable);
  std::error_code error;
  fs::path absolute = fs::absolute(path, error);
  return error ? path : absolute;
}

TuningFile parse_tuning_file(std::string_view text, std::string_view what) {
  constexpr std::array kOff{"off", "none", "no", "false", "0"};
  if (text.empty() || std::ranges::count(kOff, text::fold(text)) != 0) return {.is_off = true};
  return {parse_place(text, what), true};
}

void add_library_folders(const Folders& folders) {
  const std::scoped_lock lock(added_mutex);
  for (const auto& folder : folders) add_folder(added_folders, folder);
}

void check_settings(const Settings& settings) {
  const auto require = [](bool holds, const std::string& rule) {
    if (!holds) throw Error(ErrorCode::invalid_argument, rule);
  };
  require(settings.workspace_bytes >= kMinWorkspaceBytes &&
              settings.workspace_bytes <= kMaxWorkspaceBytes,
          fmt::format("the workspace must be from {} to {}, not {}",
                      text::format_size(kMinWorkspaceBytes), text::format_size(kMaxWorkspaceBytes),
                      text::format_size(settings.workspace_bytes)));
  require(settings.timeout.count() > 0 && settings.timeout <= kMaxTimeout,
          "the timeout must be from 1 ms to a year");
  require(settings.max_blocks > 0, "max_blocks must be at least 1");
  name(settings.transport);
}

Settings read_settings() {
  // A value out of range is no error yet, since an option may still replace it.
  Reader read{.checks_ranges = false};
  read_all(read);
  read.found.require_valid();
  return std::move(read.found.settings);
}

Environment survey_environment() {
  Reader read{.checks_ranges = true};
  read_all(read);
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view variable(*entry, std::strcspn(*entry, "="));
    if (variable.starts_with("JITCCL_") && std::ranges::count(read.known, variable) == 0) {
      read.found.unknown.emplace_back(variable);
    }
  }
  std::ranges::sort(read.found.unknown);
  return std::move(read.found);
}

void Environment::require_valid() const {
  if (!refusals.empty()) throw Error(ErrorCode::invalid_argument, refusals.front());
}

}  // namespace jitccl
