#include "jit/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <jitccl/error.hpp>

#include "cache/failure.hpp"
#include "cache/file_io.hpp"

namespace jitccl::jit {

namespace fs = std::filesystem;

// O_NONBLOCK, so that a named pipe cannot stall the caller.
InputFile::InputFile(const fs::path& path)
    : fd_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (fd_ && ::fstat(fd_.get(), &status) == 0 && S_ISREG(status.st_mode)) size_ = status.st_size;
}

std::string InputFile::read(std::uint64_t offset, std::uint64_t count) const {
  constexpr std::uint64_t kMaxRead = std::uint64_t{256} << 20;
  if (offset >= size_ || ::lseek(fd_.get(), static_cast<off_t>(offset), SEEK_SET) < 0) return {};
  try {
    return cache::read_up_to(fd_.get(), std::min({count, size_ - offset, kMaxRead}), {});
  } catch (const cache::Failure&) {
    return {};
  }
}

TempFolder::TempFolder() {
  std::error_code error;
  fs::path parent = fs::temp_directory_path(error);
  parent = error ? "/tmp" : real_path(parent);
  std::string pattern = parent / "jitccl-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) {
    const int cause = errno;
    throw_system_error(fmt::format("create a folder in {} (TMPDIR)", parent.string()), cause);
  }
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempFolder::write(std::string_view name, std::string_view bytes) const {
  fs::path file = path_ / name;
  const UniqueFd fd(::open(file.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  try {
    if (!fd) cache::fail("write", file, errno);
    cache::write_start(fd.get(), bytes, file);
  } catch (const cache::Failure& failure) {
    throw_system_error("write " + file.string(), failure.error());
  }
  return file;
}

std::string read_file(const fs::path& path, std::size_t limit) {
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
  try {
    if (!file) cache::fail("read", path, errno);
    return cache::read_up_to(file.get(), limit + 1, path);
  } catch (const cache::Failure& failure) {
    throw Error(ErrorCode::invalid_argument, failure.what());
  }
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

fs::path real_path(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  return error ? path : real;
}

void throw_system_error(std::string_view action, int error) {
  throw Error(ErrorCode::system,
              fmt::format("Cannot {}: {}.", action, std::generic_category().message(error)));
}

}  // namespace jitccl::jit
