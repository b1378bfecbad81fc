#include "tools/cli/command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "jit/text.hpp"

namespace jitccl::cli {
namespace {

auto size_parser(std::string_view option) {
  return [=](std::string_view word) { return text::parse_size(word, option); };
}

auto integer_parser(std::string_view option, int least, int most) {
  return [=](std::string_view word) {
    return static_cast<int>(text::parse_integer(word, option, least, most));
  };
}

}  // namespace

void usage_error(const std::string& message) { throw Error(ErrorCode::invalid_argument, message); }

void Arguments::blame(std::string_view option, const Error& error) {
  const std::string message = error.what();
  usage_error(message.starts_with(option) ? message : fmt::format("{}: {}", option, message));
}

std::vector<std::uint64_t> Arguments::sizes(std::string_view option) const {
  return list(option, size_parser(option));
}

std::optional<std::uint64_t> Arguments::size(std::string_view option) const {
  return value(option, size_parser(option));
}

std::vector<int> Arguments::integers(std::string_view option, int least, int most) const {
  return list(option, integer_parser(option, least, most));
}

std::optional<int> Arguments::integer(std::string_view option, int least, int most) const {
  return value(option, integer_parser(option, least, most));
}

std::optional<std::size_t> Arguments::choice(std::string_view option,
                                             const std::vector<std::string_view>& words) const {
  return value(option, [&](std::string_view word) {
    for (std::size_t index = 0; index < words.size(); ++index) {
      if (text::fold(words[index]) == text::fold(word)) return index;
    }
    usage_error(fmt::format("unknown value {}; valid values: {}", text::quote(word),
                            fmt::join(words, ", ")));
  });
}

}  // namespace jitccl::cli
