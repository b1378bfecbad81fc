#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "cache/file_io.hpp"
#include "cache/folder.hpp"

namespace jitccl::cache {

/// Creates or opens a file and locks it; on destruction, removes it. The lock excludes threads as
/// well as processes, and ends with its holder. No lock is needed for right bytes: they save work.
class LockedFile {
 public:
  /// Waits for the lock until `timeout` has passed or `give_up` returns true. Throws Failure if the
  /// file cannot be opened. `folder` must outlive this.
  LockedFile(const Folder& folder, std::string name, std::chrono::milliseconds timeout,
             const std::function<bool()>& give_up = {});
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile();

  /// Leaves the file in place on destruction, as it always is if the lock is busy.
  void keep() { keep_ = true; }

  [[nodiscard]] Lock lock() const { return lock_; }
  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::filesystem::path path() const { return folder_.path() / name_; }

 private:
  void open();
  Lock lock_named_file();
  [[nodiscard]] bool still_has_name() const;

  const Folder& folder_;
  std::string name_;
  UniqueFd fd_;
  Lock lock_ = Lock::busy;
  bool keep_ = false;
};

}  // namespace jitccl::cache
