#pragma once

// Puts the stand-in behind the library, and runs ranks on it.

#include <doctest/doctest.h>

#include <functional>
#include <jitccl/jitccl.hpp>
#include <optional>

#include "runtime/device/hip_api.hpp"
#include "tests/drivers/fake_hip.hpp"

namespace jitccl::test {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr int kRocm6 = 60'400'000;

/// Resets the stand-in, and checks at the end that nothing was leaked or misused.
class FakeHip {
 public:
  using Body = std::function<void(Communicator&)>;

  /// Opens the library that JITCCL_HIP_RUNTIME names, which by default is the whole stand-in.
  FakeHip();
  FakeHip(const FakeHip&) = delete;
  FakeHip& operator=(const FakeHip&) = delete;
  ~FakeHip();

  /// Runs `body` as one rank, and returns its error.
  std::optional<Error> run_rank(const std::string& group, int rank, int world,
                                const Body& body) const;
  /// Runs ranks as threads, and returns the error of each. `start` runs first on each thread.
  /// A thread's current device is not its rank's, and must stay so.
  std::vector<std::optional<Error>> try_threads(int world, const Body& body,
                                                const std::function<void(int)>& start = {}) const;
  /// The same, where no rank may fail.
  void threads(int world, const Body& body) const;

  /// How many resources of a kind are alive.
  [[nodiscard]] std::ptrdiff_t count(const std::string& kind) const;

  hip::Api api;  ///< For what a program that uses HIP does by itself.
  fake::State& state;
  /// Unless it names one, rank r is on device r.
  Options options{
      .device = "hip", .workspace_bytes = 2 * kMiB, .timeout = std::chrono::seconds(30)};

 private:
  std::size_t descriptors_;
};

/// Settings that lead to the stand-in, and to a cache that lasts for this run of the tests.
Settings fake_settings();
/// Reports the test as skipped if no compiler knows the target.
bool can_compile(const std::string& arch);

inline bool mentions(const std::optional<Error>& error, std::string_view text) {
  return error && std::string_view(error->what()).find(text) != std::string_view::npos;
}
inline std::string text_of(const std::optional<Error>& error) {
  return error ? error->what() : "no error";
}

}  // namespace jitccl::test
