#include <doctest/doctest.h>
#include <fmt/core.h>

#include <csignal>
#include <list>
#include <random>
#include <thread>

#include "tests/cache/fixture.hpp"

namespace jitccl::cache {
namespace {

using namespace std::chrono_literals;

TEST_SUITE_BEGIN("load");

/// Processes that share a cache too small for their keys. What they see is counted in shared
/// memory, so that a killed one is heard too.
struct Crowd : Fixture {
  static constexpr int kKeys = 96;
  static constexpr std::size_t kSize = 6000;

  Crowd() {
    config.max_bytes = kKeys * kSize / 2;
    config.warn = [this](const std::string& text) {
      if (complaints.add() < 5) fmt::print(stderr, "{}\n", text);
    };
  }

  /// Asks for entries until told to stop, one time in four by content alone.
  bool work(int seed) {
    Store store(config);
    std::minstd_rand random(static_cast<unsigned>(seed) + 1);
    do {
      const auto number = static_cast<int>(random() % kKeys);
      if (random() % 4 != 0) {
        if (!get(store, number, kSize)) wrong.add();
      } else if (const auto found = store.find_any(key_of(number).content)) {
        if (found->bytes != entry_of(number, kSize).bytes) wrong.add();
      }
      if (store.counters().damaged != 0) damaged.add();
      served.add();
    } while (stop.get() == 0);
    return true;
  }

  /// Stores a new entry, and dies in its bytes, before its rename, or in the tally.
  bool die_writing(int round) {
    faults.killed_in_write = round % 3;
    if (faults.killed_in_write == 0) faults.signal_before_rename = SIGKILL;
    return get(kKeys + round, kSize);
  }

  bool tidy() {
    while (stop.get() == 0) {
      (prunes.add() % 4 == 2 ? clear : prune)(config);
      std::this_thread::sleep_for(2ms);
    }
    return true;
  }

  SharedCount served, wrong, damaged, complaints, prunes, stop;
};

TEST_CASE_FIXTURE(Crowd, "64 processes get right bytes while others prune and writers are killed") {
  constexpr int kProcesses = 64;
  constexpr int kRounds = 9;
  constexpr int kKillsPerRound = 4;
  SUBCASE("with locks") {}
  SUBCASE("with no locks") { faults.no_locks = true; }

  int started = 0;
  std::list<Child> workers;
  const auto start_one = [&] {
    workers.emplace_back([&, seed = ++started] { return work(seed); });
  };
  while (started < kProcesses) start_one();
  Child tidier([&] { return tidy(); });
  // Rounds go on until the cache has been cleared too, however slow this host is.
  int round = 0;
  for (; round < kRounds || (prunes.get() < 3 && round < 100 * kRounds); ++round) {
    CHECK(Child([&] { return die_writing(round); }).was_killed());
    for (int kill = 0; kill < kKillsPerRound; ++kill) {
      workers.pop_front();
      start_one();
    }
  }
  stop.add();
  for (Child& worker : workers) CHECK(worker.succeeded());
  CHECK(tidier.succeeded());
  fmt::print("{} requests, {} makes, {} prunes, {} kills\n", served.get(), makes.get(),
             prunes.get(), round * (kKillsPerRound + 1));
  CHECK(prunes.get() >= 3);
  CHECK(wrong.get() == 0);
  CHECK(damaged.get() == 0);
  CHECK(complaints.get() == 0);

  for (const Listed& entry : list(config)) CHECK_FALSE(entry.damaged);
  faults.no_locks = false;
  prune(config);
  CHECK(no_leftovers());
}

struct Cost {
  int names = 0;
  int files = 0;
};

Cost cost_of(const std::function<void()>& work) {
  names_listed = files_touched = 0;
  work();
  return {names_listed, files_touched};
}

struct Scale : Fixture {
  static constexpr int kStores = 100;

  /// Adds entries that only a scan will meet. They are links, which are quick to make.
  void pad_to(int entries) {
    constexpr int kLinksPerFile = 1000;
    for (fs::path original; padding < entries; ++padding) {
      if (original.empty() || padding % kLinksPerFile == 0) {
        original = temp / std::to_string(padding);
        write_file(original, entry_of(padding).bytes);
      }
      const fs::path path = path_of(-1 - padding);
      fs::create_directory(path.parent_path());
      fs::create_hard_link(original, path);
    }
    fs::remove(root / "jitccl-entries" / "tally");  // So that the next store counts them.
    REQUIRE(cost_of([&] { REQUIRE(get(++stored)); }).files >= entries);
  }

  Cost hit() {
    return cost_of([&] { REQUIRE(has(0)); });
  }

  Cost stores() {
    // A miss opens less where its shard has no folder yet, which is mostly so in a small cache.
    for (int next = 1; next <= kStores; ++next) {
      fs::create_directory(path_of(stored + next).parent_path());
    }
    return cost_of([&] {
      for (int count = 0; count < kStores; ++count) REQUIRE(get(++stored));
    });
  }

  int padding = 0;
  int stored = 0;
};

TEST_CASE_FIXTURE(Scale, "hits and stores touch as few files among 100,000 entries as among 100") {
  constexpr int kMany = 100'000;
  REQUIRE(get(0));
  pad_to(100);
  const Cost small_hit = hit();
  const Cost small_stores = stores();
  REQUIRE(small_hit.files > 0);

  pad_to(kMany);
  CHECK(hit().names == 0);
  CHECK(hit().files == small_hit.files);
  const Cost large_stores = stores();
  CHECK(large_stores.names == small_stores.names);
  CHECK(large_stores.files == small_stores.files);
  // With no producer to name the file, one folder of the 4096 is listed.
  const Cost any = cost_of([&] { REQUIRE(Store(config).find_any(key_of(0).content)); });
  CHECK(any.names < kMany / 1000);
  CHECK(any.files <= small_hit.files + 2);

  // A full cache is scanned by one store, which makes room for those that follow.
  config.max_bytes = kMany * entry_of(0).bytes.size();
  const Cost full = cost_of([&] { REQUIRE(get(++stored)); });
  CHECK(full.names > kMany);
  const Cost after = stores();
  CHECK(after.names == small_stores.names);
  CHECK(after.files == small_stores.files);
  fmt::print("names, files: hit {}, {}; by content {}, {}; store {}, {}; evicting store {}, {}\n",
             small_hit.names, small_hit.files, any.names, any.files, large_stores.names / kStores,
             large_stores.files / kStores, full.names, full.files);
}

TEST_SUITE_END();

}  // namespace
}  // namespace jitccl::cache
