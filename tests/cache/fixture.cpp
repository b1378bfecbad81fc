#include "tests/cache/fixture.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdarg>
#include <fstream>
#include <list>
#include <random>
#include <sstream>
#include <thread>
#include <utility>

namespace jitccl::cache {

Faults faults;
std::atomic<int> names_listed;
std::atomic<int> files_touched;

namespace {

constexpr unsigned kChildSeconds = 120;
constexpr uid_t kNobody = 65534;

int failing_with(int error) {
  errno = error;
  return -1;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage): the linker's names
extern "C" {
int __real_flock(int, int);
int __real_fstatat(int, const char*, struct stat*, int);
int __real_openat(int, const char*, int, ...);
int __real_renameat(int, const char*, int, const char*);
ssize_t __real_pwrite(int, const void*, size_t, off_t);
dirent* __real_readdir(DIR*);

int __wrap_flock(int fd, int operation) {
  return faults.no_locks ? failing_with(ENOLCK) : __real_flock(fd, operation);
}

int __wrap_fstatat(int folder, const char* name, struct stat* status, int flags) {
  ++files_touched;
  return __real_fstatat(folder, name, status, flags);
}

// NOLINTNEXTLINE(modernize-avoid-variadic-functions): as openat is
int __wrap_openat(int folder, const char* name, int flags, ...) {
  ++files_touched;
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return __real_openat(folder, name, flags, mode);
}

int __wrap_renameat(int from_folder, const char* from, int to_folder, const char* to) {
  if (faults.signal_before_rename != 0) ::raise(faults.signal_before_rename);
  if (faults.rename_not_visible) return ::unlinkat(from_folder, from, 0);
  return __real_renameat(from_folder, from, to_folder, to);
}

ssize_t __wrap_pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  if (--faults.killed_in_write == 0) {
    __real_pwrite(fd, bytes, size / 2, offset);
    ::raise(SIGKILL);
  }
  if (!faults.disk_full) return __real_pwrite(fd, bytes, size, offset);
  return offset == 0 ? __real_pwrite(fd, bytes, size / 2, 0) : failing_with(ENOSPC);
}

dirent* __wrap_readdir(DIR* listing) {
  ++names_listed;
  return __real_readdir(listing);
}
}
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)

SharedCount::SharedCount()
    : value_(new (::mmap(nullptr, sizeof(*value_), PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0)) std::atomic<int>(0)) {}

void SharedCount::wait_for(int count) const {
  while (get() < count) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

Child::Child(const std::function<bool()>& body) : pid_(::fork()) {
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ > 0) return;
  ::alarm(kChildSeconds);  // So that a hang is a failure.
  try {
    ::_exit(body() ? 0 : 1);
  } catch (...) {
    ::_exit(2);
  }
}

bool Child::succeeded() {
  int status = -1;
  return ::waitpid(std::exchange(pid_, 0), &status, 0) > 0 && status == 0;
}

bool Child::was_killed() {
  int status = 0;
  return ::waitpid(std::exchange(pid_, 0), &status, 0) > 0 && WIFSIGNALED(status) &&
         WTERMSIG(status) == SIGKILL;
}

void Child::wait_until_stopped() const {
  siginfo_t info{};
  ::waitid(P_PID, static_cast<id_t>(pid_), &info, WSTOPPED | WEXITED | WNOWAIT);
  if (info.si_code != CLD_STOPPED) throw std::runtime_error("the child ended instead of stopping");
}

void Child::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  succeeded();
}

bool in_processes(int count, const std::function<bool(int)>& body) {
  SharedCount ready;
  std::list<Child> children;
  for (int index = 0; index < count; ++index) {
    children.emplace_back([&] {
      ready.add();
      ready.wait_for(count);
      return body(index);
    });
  }
  bool all = true;
  for (Child& child : children) all = child.succeeded() && all;
  return all;
}

bool as_user(uid_t user, const std::vector<gid_t>& groups, const std::function<bool()>& body) {
  return in_processes(1, [&](int) {
    return ::setgroups(groups.size(), groups.data()) == 0 && ::setgid(user) == 0 &&
           ::setuid(user) == 0 && body();
  });
}

bool as_owner_of(const fs::path& folder, const std::function<bool()>& body) {
  if (::geteuid() != 0) return Child(body).succeeded();
  return ::chown(folder.c_str(), kNobody, kNobody) == 0 && as_user(kNobody, {}, body);
}

Key key_of(int content, int producer) {
  return {digest({std::to_string(content)}), digest({std::to_string(producer)})};
}

Entry entry_of(int number, std::size_t size) {
  Entry entry{{{"number", std::to_string(number)}}, std::string(size, '\0')};
  std::minstd_rand random(static_cast<unsigned>(number) + 1);
  for (char& byte : entry.bytes) byte = static_cast<char>(random());
  return entry;
}

std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path).rdbuf();
  return bytes.str();
}

void write_file(const fs::path& path, const std::string& bytes) { std::ofstream(path) << bytes; }

std::vector<fs::path> files_in(const fs::path& folder, const std::string& extension) {
  std::vector<fs::path> files;
  for (const auto& item : fs::recursive_directory_iterator(folder)) {
    if (item.is_regular_file() && (extension.empty() || item.path().extension() == extension)) {
      files.push_back(item.path());
    }
  }
  return files;
}

Fixture::Fixture() : old_umask(::umask(022)) {
  config.directory = root;
  config.warn = [this](const std::string& text) { warnings.push_back(text); };
}

Fixture::~Fixture() {
  faults = {};
  ::umask(old_umask);
}

bool Fixture::get(Store& store, int number, std::size_t size) {
  Entry wanted = entry_of(number, size);
  const Entry got = store.find_or_make(key_of(number), [&] {
    makes.add();
    return wanted;
  });
  return got.bytes == wanted.bytes && got.labels == wanted.labels;
}

bool Fixture::get(int number, std::size_t size) {
  Store store(config);
  return get(store, number, size);
}

bool Fixture::has(int number) const { return Store(config).find(key_of(number)).has_value(); }

fs::path Fixture::path_of(int number) const {
  const std::string key = key_of(number).hex();
  return root / "jitccl-entries" / key.substr(0, 3) / (key + ".entry");
}

bool Fixture::no_leftovers() const {
  return files_in(temp.path(), ".tmp").empty() && files_in(temp.path(), ".lock").empty();
}

bool Fixture::warned_once(const std::string& about) const {
  return warnings.size() == 1 && warnings[0].find(about) != std::string::npos;
}

}  // namespace jitccl::cache
