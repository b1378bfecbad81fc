#include <doctest/doctest.h>
#include <sys/stat.h>

#include "tests/cache/fixture.hpp"

namespace jitccl::cache {
namespace {

constexpr std::size_t kKiB = 1024;

std::uint64_t entry_bytes(const fs::path& root) {
  std::uint64_t bytes = 0;
  for (const auto& file : files_in(root, ".entry")) bytes += fs::file_size(file);
  return bytes;
}

TEST_CASE_FIXTURE(Fixture, "the bound holds after each store, and the entry in use stays") {
  config.max_bytes = 100 * kKiB;
  std::size_t size = 20 * kKiB;
  SUBCASE("large entries") {}
  SUBCASE("small entries") { size = 3 * kKiB; }
  SUBCASE("no locks") { faults.no_locks = true; }
  Store store(config);
  for (int number = 1; number <= 60; ++number) {
    REQUIRE(get(store, 0, size));
    REQUIRE(get(store, number, size));
    REQUIRE(entry_bytes(root) <= config.max_bytes);
  }
  CHECK(makes.get() == 61);
  CHECK(entry_bytes(root) > config.max_bytes * 2 / 3);
  CHECK(store.counters().evictions == 61 - list(config).size());
  CHECK(has(60));
  CHECK_FALSE(has(1));
}

TEST_CASE_FIXTURE(Fixture, "the bound holds once processes that store together are done") {
  config.max_bytes = 100 * kKiB;
  CHECK(in_processes(4, [&](int index) {
    for (int number = 0; number < 40; ++number) get(100 * index + number, 2 * kKiB);
    return warnings.empty();
  }));
  CHECK(entry_bytes(root) <= config.max_bytes);
}

TEST_CASE_FIXTURE(Fixture,
                  "an entry that nearly fills the bound is kept; a larger one is refused") {
  config.max_bytes = 100 * kKiB;
  REQUIRE(get(1, 20 * kKiB));
  REQUIRE(get(2, 99 * kKiB));
  CHECK_FALSE(has(1));
  CHECK(get(3, 101 * kKiB));
  CHECK(warned_once("the limit is 102400"));
  CHECK(has(2));
}

TEST_CASE_FIXTURE(Fixture, "entries copied in by hand come under the bound") {
  for (int number = 0; number < 10; ++number) REQUIRE(get(number, 20 * kKiB));
  fs::rename(root, temp / "other");
  config.max_bytes = 100 * kKiB;
  REQUIRE(get(10));
  fs::copy(temp / "other", root, fs::copy_options::recursive | fs::copy_options::skip_existing);
  for (int number = 11; number < 25; ++number) REQUIRE(get(number));
  CHECK(entry_bytes(root) <= config.max_bytes);
}

TEST_CASE_FIXTURE(Fixture, "hits and stores do not scan the cache, even a full one") {
  constexpr int kEntries = 400;
  Store filler(config);
  for (int number = 0; number < kEntries; ++number) REQUIRE(get(filler, number));
  config.max_bytes = entry_bytes(root);
  Store store(config);
  REQUIRE(get(store, kEntries));
  REQUIRE(store.counters().evictions > 0);

  names_listed = 0;
  CHECK(store.find(key_of(kEntries)));
  CHECK(names_listed.load() == 0);
  CHECK(store.find_any(key_of(kEntries).content));
  for (int number = 1; number <= 20; ++number) REQUIRE(get(store, kEntries + number));
  CHECK(names_listed.load() < kEntries / 2);
}

TEST_CASE_FIXTURE(Fixture, "list shows every root's entries and which are damaged") {
  REQUIRE(get(1));
  fs::rename(root, temp / "image");
  config.read_only = {temp / "image", root};
  REQUIRE(get(2));
  fs::resize_file(path_of(2), 10);

  const auto listed = list(config);
  REQUIRE(listed.size() == 2);
  CHECK(listed[0].path == path_of(2));
  CHECK(listed[0].bytes == 10);
  CHECK(listed[0].damaged);
  CHECK_FALSE(listed[0].read_only);
  CHECK(listed[1].key == key_of(1).hex());
  CHECK(listed[1].labels.at("number") == "1");
  CHECK_FALSE(listed[1].damaged);
  CHECK(listed[1].read_only);
  CHECK(clear(config).entries == 1);
  CHECK(has(1));
}

TEST_CASE_FIXTURE(Fixture, "prune removes damage, then the least recently used") {
  for (int number = 1; number <= 4; ++number) REQUIRE(get(number));
  REQUIRE(has(1));
  const std::uint64_t size = fs::file_size(path_of(1));
  fs::resize_file(path_of(4), 10);
  config.max_bytes = 2 * size;
  const Removed removed = prune(config);
  CHECK(removed.entries == 2);
  CHECK(removed.bytes == size + 10);
  CHECK(has(1));
  CHECK(has(3));
}

TEST_CASE_FIXTURE(Fixture, "clear and prune leave alone what the cache did not make") {
  REQUIRE(get(1));
  fs::create_directory(root / "abc");
  fs::create_directories(path_of(2));
  const fs::path top = root / "jitccl-entries";
  const std::vector<fs::path> others{root / "tally",
                                     root / "abc" / path_of(1).filename(),
                                     top / "notes.entry",
                                     top / "work" / "mine.tmp",
                                     top / "work" / "mine.lock",
                                     path_of(1).replace_filename("notes.entry"),
                                     path_of(1).replace_extension(".backup"),
                                     path_of(2) / "inside"};
  for (const auto& path : others) write_file(path, "mine");
  fs::create_directory_symlink(root / "abc", top / "abc");
  prune(config);
  CHECK(clear(config).entries == 1);
  const auto left = files_in(root);
  CHECK(left.size() == others.size());
  for (const auto& path : left) CHECK(read_file(path) == "mine");
}

TEST_CASE_FIXTURE(Fixture, "clear removes what it can and names what it cannot") {
  CHECK(as_owner_of(temp.path(), [&] {
    get(1);
    get(2);
    const fs::path shard = path_of(1).parent_path();
    ::chmod(shard.c_str(), 0555);
    fs::path named;
    try {
      clear(config);
    } catch (const fs::filesystem_error& error) {
      named = error.path1();
    }
    ::chmod(shard.c_str(), 0755);
    return named == path_of(1) && !has(2);
  }));
}

TEST_CASE_FIXTURE(Fixture, "a cache that does not exist yet is empty and has no problem") {
  config.directory = root / "deep" / "er/";
  CHECK(list(config).empty());
  CHECK(prune(config).entries == 0);
  CHECK(clear(config).entries == 0);
  CHECK_FALSE(fs::exists(root));
  CHECK_FALSE(root_problem(config));
  CHECK(files_in(root).empty());
}

}  // namespace
}  // namespace jitccl::cache
