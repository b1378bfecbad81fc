#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "cache/unique_fd.hpp"

namespace jitccl::jit {

/// A regular file, open for reading. One that cannot be read counts as empty.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Returns fewer bytes where the file ends, and never more than 256 MiB.
  [[nodiscard]] std::string read(std::uint64_t offset = 0, std::uint64_t count = UINT64_MAX) const;

 private:
  UniqueFd fd_;
  std::uint64_t size_ = 0;
};

/// A private folder that is removed with all its content.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Creates a file in the folder and returns its path.
  [[nodiscard]] std::filesystem::path write(std::string_view name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

/// Reads a file or a pipe to its end, or until it has more than `limit` bytes. Throws
/// Error{invalid_argument} with the path and the system's reason.
std::string read_file(const std::filesystem::path& path, std::size_t limit);

bool is_file(const std::filesystem::path& path);
bool is_folder(const std::filesystem::path& path);
/// The absolute path with its links followed, or the path itself if it names nothing.
std::filesystem::path real_path(const std::filesystem::path& path);

/// Throws Error{system}: "Cannot <action>: <the meaning of the errno value>."
[[noreturn]] void throw_system_error(std::string_view action, int error);

}  // namespace jitccl::jit
