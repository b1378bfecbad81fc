#pragma once

// Runs small kernels of the tests' own on simulated devices, with no communicator.

#include <doctest/doctest.h>

#include <jitccl/error.hpp>
#include <optional>
#include <set>

#include "runtime/device/device.hpp"
#include "templates/abi.cuh"

namespace jitccl::test {

/// Two devices, and some words that both reach.
class Rig {
 public:
  static constexpr std::size_t kWords = 512;

  /// In `source`, KERNEL(name) starts a kernel. It has `args.words`, `args.device`, `args.option`.
  explicit Rig(std::string_view source, u64 seed = 1, jit::Family family = jit::Family::sm80);

  struct Shape {
    int devices = 2;
    int blocks = 1;
    int threads = 1;
    std::size_t words = kWords;  ///< How many the kernel may access.
  };
  /// Clears the words, runs the kernel on each device at once, and returns the words.
  std::vector<u64> run(const std::string& kernel, u64 option, const Shape& shape);
  /// Every value that the first word ends with, over many runs.
  std::set<u64> outcomes(const std::string& kernel, u64 option, const Shape& shape);
  /// The error that a run ends with; the test fails if there is none.
  Error failure(const std::string& kernel, u64 option, const Shape& shape);

 private:
  std::array<std::shared_ptr<Device>, 2> devices_;
  Memory words_;
  std::string image_;
  Function last_;  ///< Keeps the module loaded.
};

inline bool mentions(const Error& error, std::string_view text) {
  return std::string_view(error.what()).find(text) != std::string_view::npos;
}

}  // namespace jitccl::test
