#pragma once

// Reads words and numbers as people type them. Every function throws
// Error{invalid_argument} with the text and the valid forms; `what` names the setting.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::text {

/// The parse functions refuse a longer text.
inline constexpr std::size_t kMaxValueBytes = 64;
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string_view trim(std::string_view text);
/// Lower case, without blanks, '-' and '_': "All-Reduce" and "all_reduce" fold alike.
std::string fold(std::string_view text);

/// Text as any editor saves it, without byte order marks at its start and with every line ended by
/// '\n'. Refuses bytes that are not UTF-8, naming `source` and the line.
std::string read_utf8(std::string_view bytes, std::string_view source);

/// The text in quotes, cut short and without control characters: fit for a message.
std::string quote(std::string_view text);
/// Removes the first line from `text` and returns it, without its newline.
std::string_view take_line(std::string_view& text);

/// "4096", "8K", "8 KiB", "1.5MB", "2g". Every suffix is a power of 1024.
std::uint64_t parse_size(std::string_view text, std::string_view what);
/// "60", "2.5s", "500ms", "2m", "1h". A bare number is seconds; it must be above zero.
std::chrono::milliseconds parse_duration(std::string_view text, std::string_view what);
/// 1/0, true/false, yes/no, on/off.
bool parse_flag(std::string_view text, std::string_view what);
/// A whole number from `least` to `most`.
std::int64_t parse_integer(std::string_view text, std::string_view what, std::int64_t least,
                           std::int64_t most);
/// Such numbers with an 'x' or a '*' between them: "128x8192".
std::vector<std::size_t> parse_extents(std::string_view text, std::string_view what,
                                       std::int64_t least, std::int64_t most);

/// "512 B", "8 KiB", "1.5 MiB".
std::string format_size(std::uint64_t bytes);
/// "250 ms", "60 s".
std::string format_duration(std::chrono::milliseconds duration);

}  // namespace jitccl::text
