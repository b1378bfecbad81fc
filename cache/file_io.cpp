#include "cache/file_io.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <ctime>
#include <thread>

#include "cache/failure.hpp"

namespace jitccl::cache {

std::string read_up_to(int fd, std::size_t limit, const std::filesystem::path& path) {
  constexpr std::size_t kFirstRead = 64 << 10;
  std::string bytes;
  std::size_t done = 0;
  while (done < limit) {
    if (done == bytes.size()) bytes.resize(std::min(limit, std::max(4 * done, kFirstRead)));
    const ssize_t count = ::read(fd, &bytes[done], bytes.size() - done);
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

void write_atomically(int fd, const FileName& draft, const FileName& target, std::string_view bytes,
                      Sync sync, const std::filesystem::path& path) {
  write_start(fd, bytes, path);
  touch(fd);
  if ((sync == Sync::yes && ::fsync(fd) != 0) ||
      ::renameat(draft.folder, draft.name.c_str(), target.folder, target.name.c_str()) != 0) {
    fail("write", path, errno);
  }
}

Lock try_lock(int fd) {
  if (::flock(fd, LOCK_EX | LOCK_NB) == 0) return Lock::held;
  return errno == EWOULDBLOCK || errno == EINTR ? Lock::busy : Lock::unsupported;
}

Lock wait_for_lock(const std::function<Lock()>& attempt, std::chrono::milliseconds timeout,
                   const std::function<bool()>& give_up) {
  using std::chrono::steady_clock;
  constexpr std::chrono::microseconds kShortestPause{100};
  constexpr std::chrono::microseconds kLongestPause{10'000};
  const auto start = steady_clock::now();
  for (auto pause = kShortestPause;; pause = std::min(2 * pause, kLongestPause)) {
    const Lock lock = attempt();
    const auto waited = duration_cast<std::chrono::milliseconds>(steady_clock::now() - start);
    if (lock != Lock::busy || waited >= timeout || (give_up && give_up())) return lock;
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace jitccl::cache
