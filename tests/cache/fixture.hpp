#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "cache/maintenance.hpp"
#include "cache/store.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::cache {

namespace fs = std::filesystem;

/// How the file system misbehaves for this process. The linker routes the library's calls here.
struct Faults {
  bool no_locks = false;
  bool rename_not_visible = false;
  bool disk_full = false;
  int signal_before_rename = 0;
  int killed_in_write = 0;  ///< SIGKILL comes halfway through the write with this number, from 1.
};
extern Faults faults;
/// Names read from folders so far: the measure of how much was scanned.
extern std::atomic<int> names_listed;
/// Files and folders opened or examined by name within a folder so far.
extern std::atomic<int> files_touched;

/// A counter that forked processes share.
class SharedCount {
 public:
  SharedCount();
  SharedCount(const SharedCount&) = delete;
  SharedCount& operator=(const SharedCount&) = delete;
  ~SharedCount() { ::munmap(value_, sizeof(*value_)); }

  int add() { return ++*value_; }
  [[nodiscard]] int get() const { return *value_; }
  void wait_for(int count) const;

 private:
  std::atomic<int>* value_;
};

/// A forked process. It is killed if it outlives this object.
class Child {
 public:
  explicit Child(const std::function<bool()>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { kill(); }

  /// Waits for it to end: did `body` return true?
  bool succeeded();
  /// Waits for it to end: was it by SIGKILL?
  bool was_killed();
  void wait_until_stopped() const;
  void kill();

 private:
  pid_t pid_;
};

/// Runs `body` in `count` processes that start together: did all return true?
bool in_processes(int count, const std::function<bool(int)>& body);
/// Runs `body` in a process of this user, in these groups. Needs root.
bool as_user(uid_t user, const std::vector<gid_t>& groups, const std::function<bool()>& body);
/// Runs `body` in a process that owns `folder` and that file permissions bind.
bool as_owner_of(const fs::path& folder, const std::function<bool()>& body);

Key key_of(int content, int producer = 0);
/// Seeded bytes, different for each number.
Entry entry_of(int number, std::size_t size = 1000);
std::string read_file(const fs::path& path);
void write_file(const fs::path& path, const std::string& bytes);
/// Regular files at any depth, with this extension if one is given.
std::vector<fs::path> files_in(const fs::path& folder, const std::string& extension = "");

struct Fixture {
  Fixture();
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;
  ~Fixture();

  /// Asks for entry `number`, making it if need be: were the bytes right?
  bool get(Store& store, int number, std::size_t size = 1000);
  /// The same through a new Store, as a new run of a program would.
  bool get(int number, std::size_t size = 1000);
  [[nodiscard]] bool has(int number) const;
  [[nodiscard]] fs::path path_of(int number) const;
  [[nodiscard]] bool no_leftovers() const;
  [[nodiscard]] bool warned_once(const std::string& about) const;

  test::TempDir temp;
  fs::path root = temp / "cache";
  Config config;
  std::vector<std::string> warnings;
  SharedCount makes;
  mode_t old_umask;
};

}  // namespace jitccl::cache
