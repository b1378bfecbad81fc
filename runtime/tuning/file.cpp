#include "runtime/tuning/file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <jitccl/error.hpp>

#include "cache/failure.hpp"
#include "cache/file_io.hpp"
#include "cache/folder.hpp"
#include "jit/files.hpp"
#include "jit/text.hpp"

namespace jitccl::tuning {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kLockTimeout{10};
constexpr int kMaxLinks = 40;

[[noreturn]] void refuse(const fs::path& path, std::string_view problem) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format("cannot use the tuning file {}: {}", path.string(), problem));
}

void check_size(const fs::path& path, std::size_t bytes) {
  if (bytes > kMaxFileBytes)
    refuse(path, "it may hold at most " + text::format_size(kMaxFileBytes));
}

/// False too behind a folder that is closed to this user, as another user's home is.
bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

std::string read_bytes(const fs::path& path) {
  std::error_code error;
  // Opening a named pipe would stall the caller.
  if (!fs::is_regular_file(path, error)) {
    refuse(path, error ? error.message() : "it is not a regular file");
  }
  std::string bytes = jit::read_file(path, kMaxFileBytes);
  check_size(path, bytes.size());
  return bytes;
}

/// Follows links, even to a file that is still to be made, so that they stay links.
fs::path destination(const fs::path& path) {
  fs::path real = fs::absolute(path);
  std::error_code error;
  for (int links = 0; fs::is_symlink(real, error); ++links) {
    if (links == kMaxLinks) jit::throw_system_error("write " + path.string(), ELOOP);
    real = real.parent_path() / fs::read_symlink(real);
  }
  return real;
}

/// Makes the file's folder, and returns the file's bytes.
std::string prepare(const fs::path& path) {
  std::string bytes = is_there(path) ? read_bytes(path) : "";
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) jit::throw_system_error("create " + path.parent_path().string(), error.value());
  if (!path.has_filename()) refuse(path, "it is not a regular file");
  // Renaming would replace a read-only file all the same.
  if (::access(path.parent_path().c_str(), W_OK) != 0 ||
      (::access(path.c_str(), W_OK) != 0 && errno != ENOENT)) {
    const int cause = errno;
    jit::throw_system_error("write " + path.string(), cause);
  }
  return bytes;
}

/// Keeps two runs from losing each other's results. The file itself is replaced, so the lock is on
/// its folder. Where there are no locks, or a holder has been stopped, the update goes ahead.
UniqueFd lock_folder(const fs::path& folder) {
  UniqueFd lock(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  cache::wait_for_lock([&] { return cache::try_lock(lock.get()); }, kLockTimeout);
  return lock;
}

void replace(const fs::path& path, std::string_view bytes) {
  const fs::path draft = path.parent_path() / (".jitccl-" + cache::unique_name());
  try {
    const UniqueFd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file) cache::fail("write", path, errno);
    struct stat old{};
    if (::stat(path.c_str(), &old) == 0) ::fchmod(file.get(), old.st_mode & 0777);
    cache::write_atomically(file.get(), {AT_FDCWD, draft}, {AT_FDCWD, path}, bytes,
                            cache::Sync::yes, path);
  } catch (const cache::Failure& failure) {
    ::unlink(draft.c_str());
    jit::throw_system_error("write " + path.string(), failure.error());
  }
}

}  // namespace

Tuning load(const TuningFile& file) {
  if (!file.path || (!file.is_named && !is_there(*file.path))) return {};
  return parse_tuning(read_bytes(*file.path), file.path->string());
}

void check_updatable(const fs::path& path) {
  parse_tuning(prepare(destination(path)), path.string());
}

void update(const fs::path& path, const std::function<std::string(std::string_view)>& edit) {
  const fs::path real = destination(path);
  prepare(real);
  const UniqueFd lock = lock_folder(real.parent_path());
  const std::string bytes = edit(is_there(real) ? read_bytes(real) : "");
  check_size(path, bytes.size());
  replace(real, bytes);
}

}  // namespace jitccl::tuning
