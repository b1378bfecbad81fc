#include "cache/file_io.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <ctime>

#include "cache/failure.hpp"

namespace jitccl::cache {

std::string read_start(int fd, std::size_t limit, const std::filesystem::path& path) {
  std::string bytes(limit, '\0');
  std::size_t done = 0;
  while (done < limit) {
    const ssize_t count = ::pread(fd, &bytes[done], limit - done, static_cast<off_t>(done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail("read", path, errno);
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  bytes.resize(done);
  return bytes;
}

void write_start(int fd, std::string_view bytes, const std::filesystem::path& path) {
  // Writing past this limit raises SIGXFSZ, which would end the caller's process.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes.size() > limit.rlim_cur) {
    fail("write", path, EFBIG);
  }
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::pwrite(fd, &bytes[done], bytes.size() - done, static_cast<off_t>(done));
    if (count < 0 && errno != EINTR) fail("write", path, errno);
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  // NFS sends data, and reports a full disk, on close. Closing a copy keeps the file's lock.
  // There is no fsync: what a power cut spoils, the checksum catches.
  const int copy = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0 || (::close(copy) != 0 && errno != EINTR)) fail("write", path, errno);
}

void touch(int fd) {
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  // The kernel's own "now" is coarse, but only a file's owner may name a time.
  const std::array times{now, now};
  if (::futimens(fd, times.data()) != 0) ::futimens(fd, nullptr);
}

}  // namespace jitccl::cache
