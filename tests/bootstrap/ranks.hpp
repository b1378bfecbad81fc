#pragma once

// Runs ranks as threads or as processes, and checks their errors.

#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/wait.h>

#include <chrono>
#include <functional>
#include <jitccl/error.hpp>
#include <string>
#include <thread>
#include <vector>

#include "runtime/bootstrap/launcher.hpp"
#include "runtime/bootstrap/mesh.hpp"

namespace jitccl::test {

/// A deadline that must not pass, and one that is meant to.
inline constexpr std::chrono::seconds kPatient{30};
inline constexpr std::chrono::milliseconds kBrief{50};

/// The Error that `action` throws.
template <class Action>
Error error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return {ErrorCode::device, "nothing was thrown"};
}

inline void expect(const Error& error, ErrorCode code, int rank, const std::string& words) {
  const std::string message = error.what();
  CAPTURE(message);
  CHECK(error.code() == code);
  CHECK(error.rank() == rank);
  CHECK(message.find(words) != std::string::npos);
}

inline void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] { CHECK_NOTHROW(body(index)); });
  }
}

inline void in_mesh(int world, const std::function<void(bootstrap::Mesh&)>& body) {
  const std::string group = bootstrap::unique_group();
  in_threads(world, [&](int rank) {
    bootstrap::Mesh mesh(group, rank, world, kPatient);
    body(mesh);
  });
}

/// A forked process. Its checks cannot reach the test, so `body` says whether all went well.
class Child {
 public:
  explicit Child(const std::function<bool()>& body) : pid_(::fork()) {
    REQUIRE(pid_ >= 0);
    if (pid_ > 0) return;
    try {
      ::_exit(body() ? 0 : 1);
    } catch (...) {
      ::_exit(2);
    }
  }
  Child(const Child&) = delete;
  ~Child() { succeeded(); }

  /// Waits for it to end.
  bool succeeded() {
    if (pid_ > 0) ::waitpid(std::exchange(pid_, 0), &status_, 0);
    return status_ == 0;
  }

 private:
  pid_t pid_;
  int status_ = -1;
};

inline std::vector<int> open_descriptors() {
  std::vector<int> open;
  for (int fd = 0; fd < 1024; ++fd) {
    if (::fcntl(fd, F_GETFD) >= 0) open.push_back(fd);
  }
  return open;
}

}  // namespace jitccl::test
