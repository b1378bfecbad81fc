#pragma once

#include <stdexcept>
#include <string>

namespace jitccl {

/// Why a call failed. Values never change; new ones may be added.
enum class ErrorCode {
  invalid_argument = 1,  ///< A bad argument, option, variable or file.
  unsupported = 2,       ///< A device, target or feature that jitccl does not serve.
  not_found = 3,         ///< A library, compiler or device is missing.
  compile_failed = 4,
  cache_miss = 5,    ///< A kernel is not cached, and compiling is switched off.
  device = 6,        ///< The driver refused or failed.
  system = 7,        ///< The operating system refused or failed.
  timeout = 8,       ///< A rank did not arrive before the deadline.
  mismatch = 9,      ///< Ranks made different calls.
  peer_failed = 10,  ///< Another rank failed or has gone.
  aborted = 11,      ///< This rank called `abort`, or was interrupted while it waited.
};

/// The one exception type that jitccl throws.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, int rank = -1)
      : std::runtime_error(message), code_(code), rank_(rank) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }
  /// The rank that was late, gone or in disagreement; -1 if the error is about no rank.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  ErrorCode code_;
  int rank_;
};

}  // namespace jitccl
