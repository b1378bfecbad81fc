#include "jit/origin.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "jit/files.hpp"
#include "jit/text.hpp"

namespace jitccl::jit {
namespace {

constexpr std::uint64_t kMaxSourceBytes = 16 << 20;

/// Removes the number that `text` starts with, if any.
std::optional<int> take_number(std::string_view& text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc()) return {};
  text = {end, text.end()};
  return number;
}

/// Cuts the number from the text on either side of a file's name. NVRTC writes FILE(LINE) and
/// "line LINE of FILE"; the others write FILE:LINE.
std::optional<int> take_line_number(std::string_view& before, std::string_view& rest) {
  const bool bracketed = rest.starts_with('(');
  if (bracketed || rest.starts_with(':')) {
    std::string_view after = rest.substr(1);
    const auto number = take_number(after);
    if (number) rest = after.substr(bracketed && after.starts_with(')') ? 1 : 0);
    return number;
  }
  const auto word = before.rfind("line ");
  if (word == std::string_view::npos || !before.ends_with(" of ")) return std::nullopt;
  std::string_view digits = before.substr(word + 5);
  const auto number = take_number(digits);
  if (number) before = before.substr(0, word);
  return number;
}

}  // namespace

int Origin::first_line(std::string_view text) const {
  if (kind == stated || kind == whole_file || text.empty()) return std::max(line, 1);
  // The text may stand in a variable, far from the call. Whoever edits it has the source at hand.
  std::string source = InputFile(file).read(0, kMaxSourceBytes);
  std::erase(source, '\r');
  std::optional<int> nearest;
  int number = 1;
  for (std::size_t from = 0, at = 0; (at = source.find(text, at)) != std::string::npos;
       from = at++) {
    number += static_cast<int>(
        std::ranges::count(std::string_view(source).substr(from, at - from), '\n'));
    if (!nearest || std::abs(number - line) < std::abs(*nearest - line)) nearest = number;
  }
  return nearest.value_or(std::max(line, 1));
}

std::string relocate(std::string_view log, std::string_view text, const Origin& origin) {
  const int shift = origin.first_line(text) - 1;
  std::string result;
  std::optional<int> last;  // The line that the latest message was about.
  while (!log.empty()) {
    std::string_view rest = text::take_line(log);
    // clang and g++ quote a line behind its number: "   12 | return x;".
    std::string_view quoted = text::trim(rest);
    if (const auto number = take_number(quoted); number && last && quoted.starts_with(" |")) {
      const std::size_t width = rest.find(" |");
      result += fmt::format("{:>{}}{}\n", *number + shift, width, rest.substr(width));
      continue;
    }
    if (!rest.starts_with(' ')) last.reset();
    for (std::size_t at = 0; (at = rest.find(kUsersFile)) != std::string_view::npos;) {
      std::string_view before = rest.substr(0, at);
      rest.remove_prefix(at + kUsersFile.size());
      const std::optional<int> number = take_line_number(before, rest);
      result += before;
      if (number) {
        last = number;
        result += fmt::format("{}:{}", origin.file, *number + shift);
      } else {
        result += rest.starts_with(':') ? origin.file : kUsersFile;
      }
    }
    result += fmt::format("{}\n", rest);
  }
  return result;
}

}  // namespace jitccl::jit
