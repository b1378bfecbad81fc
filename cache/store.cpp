#include "cache/store.hpp"

#include <algorithm>
#include <future>
#include <mutex>

#include "cache/locked_file.hpp"
#include "cache/root.hpp"
#include "cache/size_bound.hpp"

namespace jitccl::cache {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// Where each host has locks of its own, a young file that looks abandoned may be in use.
constexpr std::chrono::seconds kSweepAge = 1min;
/// Keeps a timeout that means "for ever" from overflowing a clock.
constexpr std::chrono::milliseconds kLongestWait = 24h;

/// What one call has found, over however many looks it took.
struct Search {
  std::optional<Entry> entry;
  bool met_damage = false;
  bool met_newer = false;                      ///< In the writable root.
  std::function<bool(const Entry&)> serves{};  ///< If it is empty, any entry does.
};

using KeysIn = std::function<std::vector<std::string>(const Root&)>;
using Make = std::function<Entry()>;
/// What a thread got for a key; nothing if it threw.
using Outcome = std::optional<Entry>;

KeysIn only(const Key& key) {
  return [name = key.hex()](const Root&) { return std::vector{name}; };
}

}  // namespace

struct Store::State {
  explicit State(Config settings) : config(std::move(settings)) {}

  const Config config;
  const std::shared_ptr<WarnedRoots> warned =
      config.warned ? config.warned : std::make_shared<WarnedRoots>();
  std::mutex mutex;  // Guards the rest.
  Counters counters;
  std::map<Key, std::shared_future<Outcome>> in_progress;

  void count(std::uint64_t Counters::* counter, std::uint64_t amount = 1) {
    const std::scoped_lock guard(mutex);
    counters.*counter += amount;
  }

  void count(const Search& search) {
    count(search.entry ? &Counters::hits : &Counters::misses);
    if (search.met_damage) count(&Counters::damaged);
  }

  /// Runs `step`, and turns its Failure into a warning: one for each root, however often it recurs.
  template <class Step>
  bool attempt(const fs::path& root, std::string_view consequence, const Step& step) {
    try {
      step();
      return true;
    } catch (const Failure& failure) {
      if (config.warn && warned->add(root))
        config.warn(fmt::format("{}: {}", consequence, failure.what()));
      return false;
    }
  }

  void look_in(const fs::path& path, bool writable, const KeysIn& keys_in, Search& search) {
    attempt(path, "cache passed over", [&] {
      const auto root = Root::open(path, config.trust_group);
      // The writable root appears with its first entry; any other is likely misspelt.
      if (!root && !writable && !Folder::open(path, config.trust_group)) fail("open", path, ENOENT);
      if (!root) return;
      for (const std::string& key : keys_in(*root)) {
        attempt(path, "cache entry passed over", [&] {
          Decoded decoded = root->read(key, writable ? Root::Use::record : Root::Use::peek);
          search.met_damage |= decoded.condition == Condition::damaged;
          search.met_newer |= writable && decoded.condition == Condition::newer;
          if (decoded.condition == Condition::good &&
              (!search.serves || search.serves(decoded.entry))) {
            search.entry = std::move(decoded.entry);
          }
        });
        if (search.entry) return;
      }
    });
  }

  Search look_everywhere(const KeysIn& keys_in, Search search = {}) {
    if (config.directory) look_in(*config.directory, true, keys_in, search);
    for (const fs::path& path : config.read_only) {
      if (!search.entry) look_in(path, false, keys_in, search);
    }
    return search;
  }

  std::optional<Entry> find(const KeysIn& keys_in, Search search = {}) {
    search = look_everywhere(keys_in, std::move(search));
    count(search);
    return std::move(search.entry);
  }

  void store(const std::string& key, const Entry& entry, bool newer_in_place) {
    const fs::path path = config.directory.value_or(fs::path());
    const bool stored = attempt(path, "not cached", [&] {
      const Root root = Root::create(config);
      const auto refuse = [&](std::string_view why) {
        const fs::path file = root.path_of(key);
        throw Failure(fmt::format("{} {}", file.string(), why), file, EINVAL);
      };
      if (newer_in_place) refuse("was written by a newer version, and is left alone");
      const std::string file = encode_entry(key, entry);
      if (const auto limit = std::min(kMaxEntryBytes, config.max_bytes); file.size() > limit) {
        refuse(fmt::format("would take {} bytes, and the limit is {}", file.size(), limit));
      }
      root.write(key, file);
      attempt(path, "cache not tidied", [&] {
        Failures failures;
        count(&Counters::evictions, admit(root, config, key, file.size(), failures).entries);
        root.sweep(kSweepAge, failures);
        failures.throw_if_any();
      });
    });
    count(stored ? &Counters::stores : &Counters::failed_stores);
  }

  /// Among the processes that call this for a key, one makes the entry and the rest read it.
  Entry make_among_processes(const Key& key, const Make& make, Search search) {
    const fs::path path = config.directory.value_or(fs::path());
    const auto appeared = [&] {
      if (!search.entry) look_in(path, true, only(key), search);
      return search.entry.has_value();
    };
    std::optional<Folder> work;
    std::optional<LockedFile> lock;
    attempt(path, "not cached", [&] {
      work = Root::create(config).work_folder();
      lock.emplace(*work, Root::lock_name(key.hex()), config.lock_timeout, appeared);
      appeared();
    });
    count(search);
    if (search.entry) return std::move(*search.entry);
    Entry entry = make();
    store(key.hex(), entry, search.met_newer);
    return entry;
  }

  /// One thread makes the entry, and the others get it. They hand the entry over in memory, so it
  /// holds with no disk at all.
  Entry make_among_threads(const Key& key, const Make& make, Search search) {
    std::promise<Outcome> promise;
    const std::shared_future<Outcome> mine = promise.get_future().share();
    while (true) {
      std::unique_lock guard(mutex);
      const auto [place, first] = in_progress.try_emplace(key, mine);
      if (first) break;
      const std::shared_future<Outcome> theirs = place->second;
      guard.unlock();
      // That thread may first wait for another process, and only then make the entry.
      const auto patience = 2 * std::min(config.lock_timeout, kLongestWait);
      if (theirs.wait_for(patience) != std::future_status::ready) {
        return make_among_processes(key, make, std::move(search));
      }
      search.entry = theirs.get();
      if (search.entry) {
        count(search);
        return std::move(*search.entry);
      }
    }
    const auto finish = [&](Outcome outcome) {
      const std::scoped_lock guard(mutex);
      in_progress.erase(key);
      promise.set_value(std::move(outcome));
    };
    try {
      Entry entry = make_among_processes(key, make, std::move(search));
      finish(entry);
      return entry;
    } catch (...) {
      finish(std::nullopt);
      throw;
    }
  }
};

Store::Store(Config config) : state_(std::make_unique<State>(std::move(config))) {}

Store::~Store() = default;

std::optional<Entry> Store::find(const Key& key) { return state_->find(only(key)); }

std::optional<Entry> Store::find_any(const Digest& content,
                                     const std::function<bool(const Entry&)>& serves) {
  return state_->find([&](const Root& root) { return root.keys_of(content); }, {.serves = serves});
}

Entry Store::find_or_make(const Key& key, const std::function<Entry()>& make) {
  Search search = state_->look_everywhere(only(key));
  if (!search.entry) return state_->make_among_threads(key, make, std::move(search));
  state_->count(search);
  return std::move(*search.entry);
}

std::optional<Obstacle> Store::find_obstacle(const Digest& content) const {
  std::vector<fs::path> paths = config().read_only;
  if (config().directory) paths.insert(paths.begin(), *config().directory);
  std::optional<Obstacle> possible;
  for (const fs::path& path : paths) {
    try {
      const auto root = Root::open(path, config().trust_group);
      if (!root) continue;
      for (const std::string& key : root->keys_of(content)) (void)root->read(key, Root::Use::peek);
    } catch (const Failure& failure) {
      const std::optional<bool> has_entry = Root::names_content(path, content);
      if (has_entry.value_or(false)) return Obstacle{path, failure.what(), true};
      if (!has_entry && !possible) possible = Obstacle{path, failure.what(), false};
    }
  }
  return possible;
}

const Config& Store::config() const { return state_->config; }

Counters Store::counters() const {
  const std::scoped_lock guard(state_->mutex);
  return state_->counters;
}

}  // namespace jitccl::cache
