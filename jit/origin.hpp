#pragma once

// A user's text is compiled under a fixed name, so that its key does not depend on where it
// stands. The compiler's log is put right afterwards.

#include <string>
#include <string_view>

namespace jitccl::jit {

inline constexpr std::string_view kUsersFile = "your code";

/// Where a user's text stands.
struct Origin {
  std::string file;
  int line = 1;
  enum Kind {
    stated,
    whole_file,
    // The line was worked out from the start, or the end, of a call in a program's source. That
    // holds only if the text is a literal on the same line.
    call_start,
    call_end,
  } kind = stated;

  /// The line on which `text` starts. It may read the program's source, so it is for errors only.
  [[nodiscard]] int first_line(std::string_view text) const;
};

/// A compiler's log, with each place in kUsersFile moved to where `text` stands.
std::string relocate(std::string_view log, std::string_view text, const Origin& origin);

}  // namespace jitccl::jit
