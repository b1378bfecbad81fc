#include "jit/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <jitccl/error.hpp>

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
  std::string bytes(std::min({count, size_ - std::min(offset, size_), kMaxRead}), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const auto got =
        ::pread(fd_.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (got > 0) {
      done += got;
    } else if (got == 0 || errno != EINTR) {
      bytes.resize(done);
    }
  }
  return bytes;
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
  const std::string action = "write " + file.string();
  const UniqueFd fd(::open(file.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!fd) throw_system_error(action, errno);
  while (!bytes.empty()) {
    const auto put = ::write(fd.get(), bytes.data(), bytes.size());
    if (put < 0 && errno != EINTR) throw_system_error(action, errno);
    if (put > 0) bytes.remove_prefix(put);
  }
  return file;
}

std::string read_to_end(const UniqueFd& file, std::size_t limit) {
  std::string content;
  std::array<char, 16384> buffer{};
  while (content.size() <= limit) {
    const ssize_t count = file ? ::read(file.get(), buffer.data(), buffer.size()) : -1;
    if (count == 0) break;
    if (count > 0) {
      content.append(buffer.data(), static_cast<std::size_t>(count));
    } else if (!file || errno != EINTR) {
      throw Error(ErrorCode::invalid_argument, std::generic_category().message(errno));
    }
  }
  return content;
}

std::string read_users_file(const fs::path& path, std::size_t limit) {
  try {
    return read_to_end(UniqueFd(::open(path.c_str(), O_RDONLY | O_CLOEXEC)), limit);
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("cannot read {}: {}", path.string(), error.what()));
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
