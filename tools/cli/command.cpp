#include "tools/cli/command.hpp"

#include <fmt/format.h>

#include "jit/text.hpp"

namespace jitccl::cli {
namespace {

std::uint64_t parse_size(std::string_view word) { return text::parse_size(word, "size"); }

auto integer_parser(int least, int most) {
  return [=](std::string_view word) {
    return static_cast<int>(text::parse_integer(word, "number", least, most));
  };
}

}  // namespace

void usage_error(const std::string& message) { throw Error(ErrorCode::invalid_argument, message); }

void Arguments::blame(std::string_view option, const Error& error) {
  usage_error(fmt::format("{}: {}", option, error.what()));
}

std::vector<std::uint64_t> Arguments::sizes(std::string_view option) const {
  return list(option, parse_size);
}

std::optional<std::uint64_t> Arguments::size(std::string_view option) const {
  return value(option, parse_size);
}

std::vector<int> Arguments::integers(std::string_view option, int least, int most) const {
  return list(option, integer_parser(least, most));
}

std::optional<int> Arguments::integer(std::string_view option, int least, int most) const {
  return value(option, integer_parser(least, most));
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
