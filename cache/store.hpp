#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cache/key.hpp"

namespace jitccl::cache {

struct Entry {
  std::map<std::string, std::string> labels;  ///< For listings; not part of the key.
  std::string bytes;
};

/// The roots whose trouble has been reported.
class WarnedRoots {
 public:
  /// False if it was there already.
  bool add(const std::filesystem::path& root) {
    const std::scoped_lock guard(mutex_);
    return roots_.insert(root).second;
  }

 private:
  std::mutex mutex_;
  std::set<std::filesystem::path> roots_;
};

struct Config {
  std::optional<std::filesystem::path> directory;  ///< The writable root, if there is one.
  std::vector<std::filesystem::path> read_only;    ///< Further roots, searched in order.
  std::uint64_t max_bytes = std::uint64_t{1} << 30;
  bool trust_group = false;  ///< Accept, and create, folders that their group can write.
  /// How long to wait for another process that is making the same entry, before making it too.
  std::chrono::milliseconds lock_timeout = std::chrono::seconds(30);
  std::function<void(const std::string&)> warn;
  /// Stores that share this warn once between them about each root. Without it, each warns once.
  std::shared_ptr<WarnedRoots> warned;
};

/// A root that could not serve an entry which it has, or may have.
struct Obstacle {
  std::filesystem::path root;
  std::string reason;
  bool has_entry = false;  ///< False if not even its names can be read.
};

struct Counters {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t stores = 0;
  std::uint64_t failed_stores = 0;
  std::uint64_t damaged = 0;
  std::uint64_t evictions = 0;
};

/// Maps keys to bytes on disk. Any number of threads and processes may share a root. Trouble with
/// the disk never throws: damage is a miss, and a failed store is a warning.
class Store {
 public:
  explicit Store(Config config);
  ~Store();

  std::optional<Entry> find(const Key& key);
  /// Finds an entry with this content, whichever producer made it, if it `serves`.
  std::optional<Entry> find_any(const Digest& content,
                                const std::function<bool(const Entry&)>& serves = {});
  /// Finds the entry, or calls `make` and stores its result. Of all who race on a key, one makes
  /// it. What `make` throws passes through.
  Entry find_or_make(const Key& key, const std::function<Entry()>& make);

  /// After a miss, tells whether an entry with this content was passed over.
  [[nodiscard]] std::optional<Obstacle> find_obstacle(const Digest& content) const;

  [[nodiscard]] const Config& config() const;
  [[nodiscard]] Counters counters() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace jitccl::cache
