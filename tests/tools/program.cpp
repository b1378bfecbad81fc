#include "tests/tools/program.hpp"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <iterator>
#include <sstream>

#include "cache/unique_fd.hpp"
#include "runtime/base/environment.hpp"

namespace jitccl::test {
namespace {

std::vector<char*> pointers_to(Words& strings) {
  std::vector<char*> pointers;
  for (std::string& each : strings) pointers.push_back(each.data());
  pointers.push_back(nullptr);
  return pointers;
}

UniqueFd create(const std::filesystem::path& path) {
  return UniqueFd(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
}

}  // namespace

Sandbox::Sandbox()
    : environment{{"HOME", folder / "home"}, {"JITCCL_CACHE_DIR", folder / "cache"}} {
  // Only what leads to the compilers is inherited.
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH",
                           "CONDA_PREFIX", "JITCCL_NVRTC", "JITCCL_HIPRTC", "JITCCL_CLANG"}) {
    if (const auto value = environment_variable(name)) environment[name] = *value;
  }
}

Outcome Sandbox::run(Words arguments, int out, int err) const {
  arguments.insert(arguments.begin(), JITCCL_PROGRAM);
  return run_other(std::move(arguments), out, err);
}

Outcome Sandbox::run_other(Words argv, int out, int err) const {
  Words variables;
  for (const auto& [name, value] : environment) variables.push_back((name + '=').append(value));
  const UniqueFd out_file = create(folder / "stdout");
  const UniqueFd err_file = create(folder / "stderr");

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, out < 0 ? out_file.get() : out, STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, err < 0 ? err_file.get() : err, STDERR_FILENO);
  pid_t child = 0;
  const int error = ::posix_spawn(&child, argv.front().c_str(), &actions, nullptr,
                                  pointers_to(argv).data(), pointers_to(variables).data());
  ::posix_spawn_file_actions_destroy(&actions);
  REQUIRE(error == 0);

  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          read_file(folder / "stdout"), read_file(folder / "stderr")};
}

Json Sandbox::json(Words arguments) const {
  arguments.emplace_back("--json");
  const Outcome outcome = run(std::move(arguments));
  INFO(outcome.err);
  REQUIRE(outcome.status == 0);
  return outcome.json();
}

std::string Sandbox::write(const std::string& name, const std::string& content) const {
  std::ofstream(folder / name, std::ios::binary) << content;
  return folder / name;
}

Words words(const std::string& line) {
  std::istringstream stream(line);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

}  // namespace jitccl::test
