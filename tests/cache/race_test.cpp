#include <doctest/doctest.h>

#include <csignal>
#include <latch>
#include <list>
#include <random>
#include <thread>

#include "tests/cache/fixture.hpp"

namespace jitccl::cache {
namespace {

using namespace std::chrono_literals;

constexpr int kRacers = 16;

struct Race : Fixture {
  /// Asks for a cold key. Whoever makes it holds on until all have asked, and gives bytes that
  /// tell which make it was.
  std::string race(Store& store) {
    asked.add();
    const auto make = [&] {
      const int number = makes.add();
      asked.wait_for(kRacers);
      std::this_thread::sleep_for(30ms);
      return entry_of(number);
    };
    return store.find_or_make(key_of(1), make).bytes;
  }

  /// Begins to make entry 1, and stops there.
  bool stop_while_making() {
    Store(config).find_or_make(key_of(1), [] {
      ::raise(SIGSTOP);
      return Entry{};
    });
    return false;
  }

  /// Writes entry `number`, and stops just before it would appear.
  bool stop_while_writing(int number) {
    faults.signal_before_rename = SIGSTOP;
    return get(number);
  }

  SharedCount asked;
};

TEST_CASE_FIXTURE(Race, "16 processes on one cold key make it once and get the same bytes") {
  CHECK(in_processes(kRacers, [&](int) {
    Store store(config);
    return race(store) == entry_of(1).bytes && warnings.empty();
  }));
  CHECK(makes.get() == 1);
  CHECK(no_leftovers());
}

TEST_CASE_FIXTURE(Race, "16 threads on one cold key make it once and get the same bytes") {
  bool one_store = true;
  SUBCASE("sharing a Store") {}
  SUBCASE("sharing a Store, on a file system with no locks") { faults.no_locks = true; }
  SUBCASE("with a Store each") { one_store = false; }
  Store shared(config);
  std::atomic<int> right = 0;
  std::vector<std::jthread> threads(kRacers);
  for (auto& thread : threads) {
    thread = std::jthread([&] {
      Store own(config);
      if (race(one_store ? shared : own) == entry_of(1).bytes) ++right;
    });
  }
  threads.clear();
  CHECK(right.load() == kRacers);
  CHECK(makes.get() == 1);
  CHECK(no_leftovers());
}

TEST_CASE_FIXTURE(Race, "a thread whose make throws does not fail those that wait for it") {
  Store store(config);
  std::latch making(1);
  const auto make = [&]() -> Entry {
    making.count_down();
    std::this_thread::sleep_for(30ms);
    throw std::domain_error("no");
  };
  const std::jthread failing(
      [&] { CHECK_THROWS_AS(store.find_or_make(key_of(1), make), std::domain_error); });
  making.wait();
  CHECK(get(store, 1));
}

TEST_CASE_FIXTURE(Race, "when the maker is killed, one waiter takes over with no deadline") {
  config.lock_timeout = std::chrono::milliseconds::max();
  Child maker([&] { return stop_while_making(); });
  maker.wait_until_stopped();
  Child waiters([&] {
    return in_processes(4, [&](int) {
      asked.add();
      return get(1);
    });
  });
  asked.wait_for(4);
  std::this_thread::sleep_for(30ms);
  CHECK(makes.get() == 0);
  maker.kill();
  CHECK(waiters.succeeded());
  CHECK(makes.get() == 1);
  CHECK(no_leftovers());
}

TEST_CASE_FIXTURE(Race, "when the maker is stopped, the waiters finish after the deadline") {
  config.lock_timeout = 100ms;
  Child maker([&] { return stop_while_making(); });
  maker.wait_until_stopped();
  CHECK(in_processes(4, [&](int) { return get(1) && warnings.empty(); }));
  CHECK(has(1));
}

TEST_CASE_FIXTURE(Race, "with no locks, all racers get the bytes and the entry is stored") {
  faults.no_locks = true;
  CHECK(in_processes(kRacers, [&](int) { return get(1) && warnings.empty(); }));
  CHECK(has(1));
  CHECK(no_leftovers());
}

TEST_CASE_FIXTURE(Race, "a writer's files are spared while it lives, and cleaned once it is dead") {
  Child writer([&] { return stop_while_writing(1); });
  writer.wait_until_stopped();
  CHECK_FALSE(has(1));
  prune(config);
  CHECK(files_in(root, ".tmp").size() == 1);
  CHECK(files_in(root, ".lock").size() == 1);
  writer.kill();

  const auto age = [&](std::chrono::minutes by) {
    for (const auto& file : files_in(root)) {
      fs::last_write_time(file, fs::file_time_type::clock::now() - by);
    }
  };
  SUBCASE("by prune") { prune(config); }
  SUBCASE("by a later store") {
    age(2min);
    CHECK(get(2));
  }
  SUBCASE("by age alone, with no locks") {
    faults.no_locks = true;
    prune(config);
    CHECK_FALSE(no_leftovers());
    age(2h);
    prune(config);
  }
  CHECK(no_leftovers());
}

TEST_CASE_FIXTURE(Race, "evicting, pruning, clearing and killing never give readers bad bytes") {
  constexpr std::size_t kSize = 4000;
  config.max_bytes = 6 * kSize;
  const auto churn = [&](int seed, int rounds) {
    Store store(config);
    std::minstd_rand random(static_cast<unsigned>(seed) + 1);
    for (int round = 0; round < rounds; ++round) {
      if (!get(store, static_cast<int>(random() % 12), kSize)) return false;
    }
    return store.counters().damaged == 0 && warnings.empty();
  };
  CHECK(in_processes(5, [&](int index) {
    if (index > 1) return churn(index, 300);
    for (int round = 0; round < 30; ++round) {
      if (index == 0) {
        (round % 3 == 0 ? clear : prune)(config);
        std::this_thread::sleep_for(3ms);
      } else {
        const Child victim([&] { return churn(round, 1000); });
        std::this_thread::sleep_for(round * 200us);
      }
    }
    return true;
  }));
  for (const Listed& entry : list(config)) CHECK_FALSE(entry.damaged);
  prune(config);
  CHECK(no_leftovers());
}

}  // namespace
}  // namespace jitccl::cache
