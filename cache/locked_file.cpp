#include "cache/locked_file.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <thread>

#include "cache/failure.hpp"

namespace jitccl::cache {
namespace {

using namespace std::chrono_literals;

constexpr int kFlags = O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
constexpr mode_t kFileMode = 0644;
constexpr int kOpenAttempts = 100;

bool is_regular(int fd) {
  struct stat status{};
  return ::fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

}  // namespace

LockedFile::LockedFile(const Folder& folder, std::string name, std::chrono::milliseconds timeout,
                       const std::function<bool()>& give_up)
    : folder_(folder), name_(std::move(name)) {
  open();
  lock_ = wait_for_lock([this] { return lock_named_file(); }, timeout, give_up);
}

LockedFile::~LockedFile() {
  if (lock_ == Lock::busy) return;
  if (!keep_ && still_has_name()) ::unlinkat(folder_.fd(), name_.c_str(), 0);
  // Closing is not enough: a child forked meanwhile shares the lock.
  ::flock(fd(), LOCK_UN);
}

void LockedFile::open() {
  int error = 0;
  for (int attempt = 0; attempt < kOpenAttempts; ++attempt) {
    fd_ = UniqueFd(::openat(folder_.fd(), name_.c_str(), kFlags | O_CREAT | O_EXCL, kFileMode));
    if (fd_) {
      folder_.share(fd());
      return;
    }
    error = errno;
    if (error != EEXIST) break;

    fd_ = UniqueFd(::openat(folder_.fd(), name_.c_str(), kFlags));
    error = fd_ ? EINVAL : errno;
    if (fd_ && is_regular(fd())) return;
    if (error == EACCES && attempt < kOpenAttempts / 2) {
      std::this_thread::sleep_for(1ms);  // A member of the group may be about to share it.
    } else if (fd_ || error == EACCES || error == EISDIR || error == ELOOP || error == ENXIO) {
      folder_.discard(name_);
    }
  }
  fail("create", path(), error);
}

Lock LockedFile::lock_named_file() {
  for (int attempt = 0; attempt < kOpenAttempts; ++attempt) {
    const Lock lock = try_lock(fd());
    if (lock != Lock::held || still_has_name()) return lock;
    // The last holder removed the file, so its lock excludes nobody. Try the new one at once: to
    // give up now would leave behind a file that nobody holds.
    open();
  }
  return Lock::unsupported;
}

bool LockedFile::still_has_name() const {
  struct stat mine{};
  struct stat named{};
  return ::fstat(fd(), &mine) == 0 &&
         ::fstatat(folder_.fd(), name_.c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
         mine.st_dev == named.st_dev && mine.st_ino == named.st_ino;
}

}  // namespace jitccl::cache
