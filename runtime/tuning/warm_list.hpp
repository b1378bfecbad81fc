#pragma once

// A list of kernels, which JITCCL_RECORD writes and `jitccl warm --from` reads. One JSON object a
// line, each with its own version, so that lists can be concatenated:
//
//   {"version":2,"arch":"sm90","op":"all_reduce","algo":"push","dtype":"bf16","reduce":"sum",...}
//
// Version 1 is the same without users' code.

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "jit/target.hpp"
#include "runtime/dispatch/operation.hpp"

namespace jitccl {

inline constexpr std::size_t kMaxWarmListBytes = std::size_t{16} << 20;

struct WarmItem {
  jit::Target target;
  Specialization specialization;

  bool operator==(const WarmItem&) const = default;
};

/// One line of a list, without its newline.
std::string format_warm_item(const WarmItem& item);

/// Adds a line, unless the file has it. Any number of processes may do so at once. A failure is a
/// warning in the log.
void append_to_warm_list(const std::filesystem::path& file, const WarmItem& item);

/// Throws Error{invalid_argument} with `source` and the line, at the first entry that is wrong.
std::vector<WarmItem> parse_warm_list(std::string_view content, std::string_view source);
/// Reads a warm list from a file or a pipe. One that cannot be read is an invalid argument too.
std::vector<WarmItem> read_warm_list(const std::filesystem::path& file);

}  // namespace jitccl
