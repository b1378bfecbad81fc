#include "cache/folder.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/random.h>

#include <array>
#include <cstdio>
#include <memory>
#include <tuple>

#include "cache/failure.hpp"
#include "cache/key.hpp"

namespace jitccl::cache {
namespace {

namespace fs = std::filesystem;

constexpr int kFolderFlags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
constexpr mode_t kFolderMode = 0755;

/// Why someone other than this user and root could write the file, if they could.
std::optional<std::string> distrust(const struct stat& status, bool trust_group) {
  if ((status.st_mode & S_IWOTH) != 0) return "anyone can write it (chmod o-w mends that)";
  const bool foreign = status.st_uid != ::geteuid() && status.st_uid != 0;
  if (!foreign && (status.st_mode & S_IWGRP) == 0) return std::nullopt;

  const std::string who = foreign ? fmt::format("it belongs to user {}", status.st_uid)
                                  : std::string("its group can write it");
  if (!trust_group) return who + " (JITCCL_CACHE_TRUST_GROUP=1 accepts a group's cache)";
  if (status.st_gid == ::getegid() || ::group_member(status.st_gid) != 0) return std::nullopt;
  return fmt::format("{}, and you are not in its group, {}", who, status.st_gid);
}

/// Whether this call made it. std::filesystem would leave it as writable as the umask allows.
bool make_folders(const fs::path& path) {
  if (::mkdir(path.c_str(), kFolderMode) == 0) return true;
  if (errno == ENOENT && path.has_relative_path() && path.has_parent_path()) {
    make_folders(path.parent_path());
    if (::mkdir(path.c_str(), kFolderMode) == 0) return true;
  }
  if (const int error = errno; error != EEXIST) fail("create", path, error);
  return false;
}

}  // namespace

Folder::Folder(UniqueFd fd, fs::path path, bool trust_group)
    : fd_(std::move(fd)), path_(std::move(path)), trust_group_(trust_group) {
  struct stat status{};
  if (::fstat(fd_.get(), &status) != 0) fail("examine", path_, errno);
  require_trusted(status, path_);
  group_ = status.st_gid;
}

std::optional<Folder> Folder::open(const fs::path& path, bool trust_group) {
  UniqueFd fd(::open(path.c_str(), kFolderFlags));
  if (fd) return Folder(std::move(fd), path, trust_group);
  if (errno != ENOENT) fail("open", path, errno);
  return std::nullopt;
}

Folder Folder::create(const fs::path& path, bool trust_group) {
  if (auto folder = open(path, trust_group)) return std::move(*folder);
  const bool made = make_folders(path.has_filename() ? path : path.parent_path());
  auto folder = open(path, trust_group);
  if (!folder) fail("create", path, ENOENT);
  if (made) folder->share(folder->fd());
  return std::move(*folder);
}

std::optional<Folder> Folder::open_child(const std::string& name) const {
  fs::path path = path_ / name;
  UniqueFd child(::openat(fd(), name.c_str(), kFolderFlags | O_NOFOLLOW));
  if (child) return Folder(std::move(child), std::move(path), trust_group_);
  if (errno != ENOENT) fail("open", path, errno);
  return std::nullopt;
}

Folder Folder::create_child(const std::string& name) const {
  const fs::path path = path_ / name;
  const bool made = ::mkdirat(fd(), name.c_str(), kFolderMode) == 0;
  if (!made && errno != EEXIST) fail("create", path, errno);
  auto child = open_child(name);
  if (!child) fail("create", path, ENOENT);
  if (made) {
    share(child->fd());
    if (trust_group_) child->group_ = group_;
  }
  return std::move(*child);
}

std::vector<std::string> Folder::names() const {
  const auto close_listing = [](DIR* listing) { ::closedir(listing); };
  // A descriptor of its own, since a listing keeps its position there and closes it.
  const int own = ::openat(fd(), ".", kFolderFlags);
  if (own < 0 && errno == ENOENT) return {};
  const std::unique_ptr<DIR, decltype(close_listing)> listing(own < 0 ? nullptr : ::fdopendir(own));
  if (!listing) {
    const int error = errno;
    UniqueFd(own).reset();
    fail("list", path_, error);
  }
  std::vector<std::string> found;
  while (true) {
    errno = 0;
    const dirent* item = ::readdir(listing.get());
    if (item == nullptr) break;
    found.emplace_back(item->d_name);
  }
  if (errno != 0 && errno != ENOENT) fail("list", path_, errno);
  return found;
}

std::optional<FileInfo> Folder::info(const std::string& name) const {
  struct stat status{};
  if (::fstatat(fd(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) {
    if (const int error = errno; error != ENOENT) fail("examine", path_ / name, error);
    return std::nullopt;
  }
  const auto modified = std::chrono::seconds(status.st_mtim.tv_sec) +
                        std::chrono::nanoseconds(status.st_mtim.tv_nsec);
  return FileInfo{static_cast<std::uint64_t>(status.st_size),
                  std::chrono::system_clock::time_point(modified)};
}

bool Folder::discard(const std::string& name) const {
  if (::unlinkat(fd(), name.c_str(), 0) == 0) return true;
  if (errno == EISDIR && ::unlinkat(fd(), name.c_str(), AT_REMOVEDIR) == 0) return true;
  if (errno == ENOTEMPTY || errno == EEXIST) {
    const std::string aside = unique_name() + ".aside";
    if (::renameat(fd(), name.c_str(), fd(), aside.c_str()) == 0) return true;
  }
  if (const int error = errno; error != ENOENT) fail("remove", path_ / name, error);
  return false;
}

void Folder::require_trusted(const struct stat& status, const fs::path& path) const {
  if (const auto reason = distrust(status, trust_group_)) {
    throw Failure(fmt::format("{} is not trusted: {}", path.string(), *reason), path, EACCES);
  }
}

void Folder::share(int fd) const {
  struct stat status{};
  if (!trust_group_ || ::fstat(fd, &status) != 0) return;
  // Where these fail the file still serves its owner, and other members are told why not them.
  if (status.st_gid != group_) std::ignore = ::fchown(fd, static_cast<uid_t>(-1), group_);
  const mode_t rights = S_ISDIR(status.st_mode) ? S_IRWXG | S_ISGID : S_IRGRP | S_IWGRP;
  ::fchmod(fd, (status.st_mode & ALLPERMS) | rights);
}

std::string unique_name() {
  std::array<char, 16> noise{};
  // The thread and the time are for a kernel that has no random bytes to give.
  std::ignore = ::getrandom(noise.data(), noise.size(), GRND_NONBLOCK);
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  return digest({{noise.data(), noise.size()}, fmt::format("{} {}", ::gettid(), now)}).hex();
}

}  // namespace jitccl::cache
