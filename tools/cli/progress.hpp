#pragma once

#include <chrono>
#include <cstddef>
#include <string_view>

namespace jitccl::cli {

/// Shows progress on standard error. A terminal gets one line that is rewritten. A log gets a line
/// for each tenth of the work, and for any step that ends five seconds after the last line.
class Progress {
 public:
  explicit Progress(std::size_t total);

  /// Counts one step as done. For one thread at a time.
  void step(std::string_view detail);

 private:
  std::size_t total_;
  std::size_t done_ = 0;
  bool terminal_;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
};

}  // namespace jitccl::cli
