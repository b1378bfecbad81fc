#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::cli {

using Json = nlohmann::ordered_json;

/// Writes to standard output at once. Throws Error{system} if the text did not get there.
void print(std::string_view text);
/// Bytes that are not UTF-8, as in some paths, become U+FFFD.
void print_json(const Json& value);
/// Writes a line to standard error, from any thread.
void print_note(std::string_view line);
/// Rewrites the last line of a terminal's standard error; notes appear above it. Empty erases it.
void print_status(std::string_view line);

using Row = std::vector<std::string>;
/// Lines of aligned columns. `alignment` has 'r' for each column set to the right, such as "llr".
std::string table(const std::vector<Row>& rows, std::string_view alignment = "");

/// "1 kernel", "2 kernels".
std::string count_of(std::size_t count, std::string_view noun);

}  // namespace jitccl::cli
