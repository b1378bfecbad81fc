#include "jit/text.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <jitccl/error.hpp>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>

namespace jitccl::text {
namespace {

constexpr std::string_view kBlanks = " \t\r\n\v\f";

struct Unit {
  std::string_view spellings;  ///< Each between bars.
  long double scale;
};

constexpr std::array kSizeUnits{Unit{"||b|byte|bytes|", 1}, Unit{"|k|kb|ki|kib|", 0x1p10L},
                                Unit{"|m|mb|mi|mib|", 0x1p20L}, Unit{"|g|gb|gi|gib|", 0x1p30L},
                                Unit{"|t|tb|ti|tib|", 0x1p40L}};
constexpr std::array kTimeUnits{Unit{"|ms|msec|", 1}, Unit{"||s|sec|secs|second|seconds|", 1e3L},
                                Unit{"|m|min|mins|minute|minutes|", 60e3L},
                                Unit{"|h|hr|hour|hours|", 3600e3L}};

[[noreturn]] void refuse(std::string_view text, std::string_view what, std::string_view wanted) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: {} is not {}.", what, quote(text), wanted));
}

char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

/// Reads a decimal number and a unit. By hand, since strtold follows the caller's locale.
std::optional<long double> quantity(std::string_view text, std::span<const Unit> units) {
  if (text.size() > kMaxValueBytes) return {};
  text = trim(text);
  const auto number = text.substr(0, text.find_first_not_of("0123456789."));
  if (number.empty() || number == "." || std::ranges::count(number, '.') > 1) return {};
  long double digits = 0;
  long double divisor = 1;
  for (std::size_t i = 0; i < number.size(); ++i) {
    if (number[i] != '.') digits = (digits * 10) + (number[i] - '0');
    if (i > number.find('.')) divisor *= 10;
  }
  std::string suffix(trim(text.substr(number.size())));
  std::ranges::transform(suffix, suffix.begin(), lower);
  if (suffix.find('|') != std::string::npos) return {};
  for (const Unit& unit : units) {
    if (unit.spellings.find(fmt::format("|{}|", suffix)) != std::string_view::npos) {
      return digits * unit.scale / divisor;
    }
  }
  return {};
}

}  // namespace

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string fold(std::string_view text) {
  std::string folded;
  for (const char c : text) {
    if (c != '-' && c != '_' && kBlanks.find(c) == std::string_view::npos) folded += lower(c);
  }
  return folded;
}

std::string read_utf8(std::string_view bytes, std::string_view source) {
  while (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
  std::string text;
  for (; !bytes.empty(); bytes.remove_prefix(1)) {
    if (!bytes.starts_with("\r\n")) text += bytes.front() == '\r' ? '\n' : bytes.front();
  }
  // The JSON writer leaves out what is not UTF-8, so the round trip first differs there. No text
  // has a zero byte either.
  using Json = nlohmann::json;
  const std::string valid = Json::parse(
      Json(text.substr(0, text.find('\0'))).dump(-1, ' ', false, Json::error_handler_t::ignore));
  if (valid == text) return text;
  const auto line = 1 + std::count(text.begin(), std::ranges::mismatch(text, valid).in1, '\n');
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}:{}: not UTF-8 text; if it is UTF-16 or another encoding, save the "
                          "file as UTF-8",
                          source, line));
}

std::string quote(std::string_view text) {
  std::string shown(text.substr(0, kMaxValueBytes));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return fmt::format("'{}{}'", shown, text.size() > kMaxValueBytes ? "..." : "");
}

std::string_view take_line(std::string_view& text) {
  const auto line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

std::uint64_t parse_size(std::string_view text, std::string_view what) {
  const auto bytes = quantity(text, kSizeUnits);
  // "1.5" is a size whose suffix was forgotten, whereas "0.1M" may be rounded.
  const bool in_bytes = quantity(text, std::span(kSizeUnits).first(1)).has_value();
  if (!bytes || *bytes >= 0x1p64L || (in_bytes && *bytes != std::floor(*bytes))) {
    refuse(text, what, "a size below 2^64 bytes, such as 4096, 8K, 1.5MiB or 2G");
  }
  return static_cast<std::uint64_t>(*bytes);
}

std::chrono::milliseconds parse_duration(std::string_view text, std::string_view what) {
  // Short enough to add to a clock that counts nanoseconds in 64 bits.
  constexpr long double kCentury = 100 * 365 * 86400e3L;
  const auto ms = quantity(text, kTimeUnits);
  if (!ms || *ms <= 0 || *ms > kCentury) {
    refuse(text, what, "a time above zero and up to 100 years, such as 60, 2.5s, 500ms, 2m or 1h");
  }
  return std::chrono::milliseconds(static_cast<std::int64_t>(std::ceil(*ms)));
}

bool parse_flag(std::string_view text, std::string_view what) {
  std::string word(text.size() > kMaxValueBytes ? "" : trim(text));
  std::ranges::transform(word, word.begin(), lower);
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  refuse(text, what, "one of 1, 0, true, false, yes, no, on and off");
}

std::int64_t parse_integer(std::string_view text, std::string_view what, std::int64_t least,
                           std::int64_t most) {
  std::string_view digits = text.size() > kMaxValueBytes ? "" : trim(text);
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.remove_prefix(1);
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end() || value < least || value > most) {
    refuse(text, what, fmt::format("a whole number from {} to {}", least, most));
  }
  return value;
}

std::vector<std::size_t> parse_extents(std::string_view text, std::string_view what,
                                       std::int64_t least, std::int64_t most) {
  if (text.size() > kMaxValueBytes) {
    refuse(text, what, fmt::format("within the limit of {} characters", kMaxValueBytes));
  }
  std::vector<std::size_t> extents;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find_first_of("xX*", start), text.size());
    extents.push_back(parse_integer(text.substr(start, end - start), what, least, most));
    start = end + 1;
  }
  return extents;
}

std::string format_size(std::uint64_t bytes) {
  constexpr std::array kNames{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kNames.size(); ++unit) value /= 1024;
  return fmt::format("{} {}", std::round(value * 10) / 10, kNames.at(unit));
}

std::string format_duration(std::chrono::milliseconds duration) {
  if (duration.count() < 1000) return fmt::format("{} ms", duration.count());
  return fmt::format("{} s", static_cast<double>(duration.count()) / 1000);
}

}  // namespace jitccl::text
