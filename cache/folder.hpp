#pragma once

#include <sys/stat.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cache/unique_fd.hpp"

namespace jitccl::cache {

struct FileInfo {
  std::uint64_t bytes = 0;
  std::chrono::system_clock::time_point modified;

  [[nodiscard]] auto age() const { return std::chrono::system_clock::now() - modified; }
};

/// An open folder that no stranger can write. All access goes through its descriptor, so what was
/// checked cannot be swapped for something else. Trouble throws Failure.
class Folder {
 public:
  /// Nothing if it does not exist.
  static std::optional<Folder> open(const std::filesystem::path& path, bool trust_group);
  static Folder create(const std::filesystem::path& path, bool trust_group);

  /// Opens a folder within this one, which may not be a symbolic link.
  [[nodiscard]] std::optional<Folder> open_child(const std::string& name) const;
  [[nodiscard]] Folder create_child(const std::string& name) const;

  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] std::optional<FileInfo> info(const std::string& name) const;
  /// Frees a name, whatever has it; false if nothing did. A folder with something in it is only
  /// moved aside, since the cache did not put that there.
  bool discard(const std::string& name) const;

  /// Throws, with EACCES, if a stranger can write this file of the folder.
  void require_trusted(const struct stat& status, const std::filesystem::path& path) const;
  /// In a group cache, opens something just created here to the group, whatever the umask.
  void share(int fd) const;

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  Folder(UniqueFd fd, std::filesystem::path path, bool trust_group);

  UniqueFd fd_;
  std::filesystem::path path_;
  bool trust_group_;
  gid_t group_ = 0;
};

/// 32 hexadecimal digits that no other thread, process or host comes up with.
std::string unique_name();

}  // namespace jitccl::cache
