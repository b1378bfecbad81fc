// A rank for the tests to direct. It answers each line of its input with one line:
//
//   join MILLISECONDS NAME   Joins its launcher's job, and prints all ranks' names or the error.
//   set VARIABLE VALUE       Sets a variable, as a worker of mp.spawn does.
//   fork                     Starts a child that only lives on, as a data loader does.

#include <poll.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <jitccl/error.hpp>

#include "runtime/bootstrap/launcher.hpp"
#include "runtime/bootstrap/mesh.hpp"

namespace jitccl::bootstrap {
namespace {

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::string join(Mesh::Timeout timeout, const std::string& name) {
  try {
    const Membership job = from_launcher(variable);
    Mesh mesh(job.group, job.rank, job.world, timeout, job.unnamed_job);
    std::string names;
    for (const Message& message : mesh.exchange("names", name, timeout)) names += message.bytes;
    return names;
  } catch (const Error& error) {
    return error.what();
  }
}

std::string obey(const std::string& order) {
  if (order == "fork") {
    if (::fork() != 0) return "done";
    pollfd hang_up{.fd = STDIN_FILENO};
    ::poll(&hang_up, 1, -1);
    ::_exit(0);
  }
  std::string first;
  std::string second;
  std::cin >> first >> second;
  if (order == "join") return join(Mesh::Timeout(std::stoi(first)), second);
  ::setenv(first.c_str(), second.c_str(), /*replace=*/1);
  return "done";
}

}  // namespace
}  // namespace jitccl::bootstrap

int main() {
  std::cout << ::getpid() << '\n' << std::flush;
  for (std::string order; std::cin >> order;)
    std::cout << jitccl::bootstrap::obey(order) << '\n' << std::flush;
}
