#include "jit/process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <jitccl/error.hpp>
#include <optional>
#include <thread>

#include "jit/files.hpp"
#include "jit/text.hpp"

namespace jitccl::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxOutput = std::size_t{256} << 20;

/// A running program. It leads a process group, so that its own children end with it.
class Child {
 public:
  Child(const fs::path& program, std::vector<std::string> arguments, int output) {
    arguments.insert(arguments.begin(), program.string());
    std::vector<char*> argv;
    argv.reserve(arguments.size() + 1);
    for (std::string& argument : arguments) argv.push_back(argument.data());
    argv.push_back(nullptr);
    const std::string action = "run " + program.string();

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    // Signals that the host program blocks or ignores would stay so in the child.
    sigset_t signals;
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(
        &attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    const int error =
        ::posix_spawn(&pid_, program.c_str(), &files, &attributes, argv.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    if (error != 0) throw_system_error(action, error);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (ended_) return;
    ::kill(-pid_, SIGKILL);
    while (::waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  /// The wait status, once it has ended. A host program that ignores SIGCHLD loses the status;
  /// that reads as success, and callers check what the program made.
  std::optional<int> status() {
    int status = 0;
    ended_ = ::waitpid(pid_, &status, WNOHANG) != 0;
    return ended_ ? std::optional(status) : std::nullopt;
  }

 private:
  pid_t pid_ = 0;
  bool ended_ = false;
};

/// Appends what is ready within the time given; false if nothing was.
bool read_some(UniqueFd& pipe, std::string& output, int wait_ms) {
  pollfd request{pipe.get(), POLLIN, 0};
  if (!pipe || ::poll(&request, 1, wait_ms) <= 0) return false;
  std::array<char, 16384> buffer{};
  const auto got = ::read(pipe.get(), buffer.data(), buffer.size());
  if (got == 0) pipe.reset();
  if (got > 0) output.append(buffer.data(), got);
  return got > 0;
}

}  // namespace

ProcessResult run_process(const fs::path& program, std::vector<std::string> arguments,
                          std::chrono::milliseconds deadline) {
  const auto end = std::chrono::steady_clock::now() + deadline;
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw_system_error("create a pipe", errno);
  UniqueFd reader(ends[0]);
  UniqueFd writer(ends[1]);
  Child child(program, std::move(arguments), writer.get());
  writer.reset();

  // The end of the output is not the end of the program: a fork of this process may hold the pipe.
  std::string output;
  std::optional<int> status;
  while (true) {
    if (!read_some(reader, output, status ? 0 : 20)) {
      if (status) break;
      status = child.status();
      if (!status && !reader) std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
    if (output.size() > kMaxOutput || std::chrono::steady_clock::now() > end) {
      throw Error(ErrorCode::system,
                  fmt::format("{} was stopped: it ran for more than {}, or wrote more than {}.",
                              program.string(), text::format_duration(deadline),
                              text::format_size(kMaxOutput)));
    }
  }
  if (WIFSIGNALED(*status)) output += fmt::format("\nKilled by signal {}.", WTERMSIG(*status));
  return {*status == 0, std::move(output)};
}

std::vector<fs::path> find_programs(std::span<const std::string> names,
                                    std::span<const fs::path> folders) {
  std::vector<fs::path> found;
  for (const std::string& name : names) {
    for (const fs::path& folder : folders) {
      const std::string file = folder.native() + '/' + name;
      if (::access(file.c_str(), X_OK) == 0 && is_file(file)) found.emplace_back(file);
    }
  }
  return found;
}

std::vector<std::string> llvm_program_names(std::string_view stem) {
  std::vector<std::string> names;
  for (int version = kOldestLlvm; version < kOldestLlvm + 8; ++version) {
    names.push_back(fmt::format("{}-{}", stem, version));
  }
  names.emplace_back(stem);
  return names;
}

std::string list_paths(std::span<const fs::path> paths) {
  if (paths.empty()) return "no folder";
  const std::vector<std::string> names(paths.begin(), paths.end());
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace jitccl::jit
