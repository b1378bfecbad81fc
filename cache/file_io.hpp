#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace jitccl::cache {

// `path` is only for the text of the Failure that these throw.

/// The first `limit` bytes of a file, or all of a shorter one.
std::string read_start(int fd, std::size_t limit, const std::filesystem::path& path);
/// Writes at the start of a file.
void write_start(int fd, std::string_view bytes, const std::filesystem::path& path);
/// Sets the modification time to now, if allowed.
void touch(int fd);

}  // namespace jitccl::cache
