#include "tools/cli/progress.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include "tools/cli/output.hpp"

namespace jitccl::cli {

Progress::Progress(std::size_t total) : total_(total), terminal_(::isatty(STDERR_FILENO) == 1) {}

void Progress::step(std::string_view detail) {
  ++done_;
  const std::string line = fmt::format("[{}/{}] {}", done_, total_, detail);
  const auto now = std::chrono::steady_clock::now();
  const bool new_tenth = done_ * 10 / total_ != (done_ - 1) * 10 / total_;
  if (terminal_) {
    print_status(done_ < total_ ? line : "");
  } else if (new_tenth || now - last_line_ >= std::chrono::seconds(5)) {
    print_note(line);
    last_line_ = now;
  }
}

}  // namespace jitccl::cli
