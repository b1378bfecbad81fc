#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <array>

#include "cache/format.hpp"
#include "tests/cache/fixture.hpp"

namespace jitccl::cache {
namespace {

TEST_CASE("a digest depends on where the fields divide") {
  CHECK(digest({"ab", "c"}) == digest({"ab", "c"}));
  CHECK(digest({"ab", "c"}) != digest({"a", "bc"}));
  CHECK(digest({"a"}) != digest({"a", ""}));
}

TEST_CASE_FIXTURE(Fixture, "an entry is made once, and the counters say so") {
  Store store(config);
  CHECK(get(store, 1));
  CHECK(get(store, 1));
  CHECK_FALSE(store.find(key_of(1, 9)));
  CHECK(store.counters().hits == 1);
  CHECK(store.counters().misses == 2);
  CHECK(store.counters().stores == 1);
  CHECK(get(1));
  CHECK(makes.get() == 1);
  CHECK(warnings.empty());
  CHECK(no_leftovers());
}

TEST_CASE_FIXTURE(Fixture, "find_any gives any producer's sound entry") {
  Store store(config);
  store.find_or_make(key_of(1, 7), [] { return entry_of(7); });
  for (const int producer : {0, 3, 5}) {
    write_file(path_of(1).replace_filename(key_of(1, producer).hex() + ".entry"), "damaged");
  }
  CHECK(store.find_any(key_of(1).content).value().bytes == entry_of(7).bytes);
  CHECK_FALSE(store.find_any(key_of(2).content));
}

TEST_CASE_FIXTURE(Fixture, "what make throws passes through, and the key can be made later") {
  Store store(config);
  CHECK_THROWS_AS(store.find_or_make(key_of(1), []() -> Entry { throw std::domain_error("no"); }),
                  std::domain_error);
  CHECK(no_leftovers());
  CHECK(get(store, 1));
}

TEST_CASE_FIXTURE(Fixture, "a moved cache hits, and a read-only root is never written") {
  REQUIRE(get(1));
  fs::rename(root, temp / "moved");
  const fs::path file = files_in(temp / "moved", ".entry").at(0);
  const auto written = fs::last_write_time(file);
  config.read_only = {temp / "moved"};
  CHECK(get(1));
  CHECK(Store(config).find_any(key_of(1).content));
  CHECK_FALSE(fs::exists(root));
  CHECK(fs::last_write_time(file).time_since_epoch().count() == written.time_since_epoch().count());

  config.read_only = {};
  config.directory = temp / "moved";
  CHECK(get(1));
  CHECK(makes.get() == 1);
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(Fixture, "a misspelt read-only root is named once") {
  config.read_only = {temp / "misspelt"};
  Store store(config);
  CHECK(get(store, 1));
  CHECK(get(store, 2));
  CHECK(warned_once("misspelt"));
}

TEST_CASE("every flipped bit and every truncation is damage") {
  const std::string file = encode_entry("key", entry_of(1, 20));
  REQUIRE(decode_entry("key", file).condition == Condition::good);
  for (std::size_t bit = 0; bit < 8 * file.size(); ++bit) {
    std::string flipped = file;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    CHECK(decode_entry("key", flipped).condition == Condition::damaged);
    CHECK(decode_entry("key", file.substr(0, bit / 8)).condition == Condition::damaged);
  }
  CHECK(decode_entry("key", seal(std::string(20, '\xff'))).condition == Condition::damaged);
}

TEST_CASE_FIXTURE(Fixture, "a damaged entry costs one make, then hits") {
  REQUIRE(get(1));
  REQUIRE(get(2));
  const fs::path path = path_of(1);
  const std::string sound = read_file(path);
  fs::remove(path);
  SUBCASE("empty") { write_file(path, ""); }
  SUBCASE("truncated") { write_file(path, sound.substr(0, 500)); }
  SUBCASE("lengthened") { write_file(path, sound + "more"); }
  SUBCASE("overwritten") { write_file(path, std::string(sound).replace(500, 4, "oops")); }
  SUBCASE("another key's entry") { fs::copy_file(path_of(2), path); }
  SUBCASE("a FIFO") { REQUIRE(::mkfifo(path.c_str(), 0600) == 0); }
  SUBCASE("a folder") { fs::create_directory(path); }
  SUBCASE("a folder with content") { fs::create_directories(path / "content"); }
  SUBCASE("a link to itself") { fs::create_symlink(path, path); }
  SUBCASE("over the size limit") {
    write_file(path, sound);
    fs::resize_file(path, 64 * kMaxEntryBytes);
  }
  Store store(config);
  CHECK(get(store, 1));
  CHECK(get(store, 1));
  CHECK(makes.get() == 3);
  CHECK(store.counters().damaged == 1);
  CHECK(read_file(path) == sound);
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(Fixture, "damage to the cache's other files mends itself") {
  REQUIRE(get(2));
  const fs::path top = root / "jitccl-entries";
  const std::array paths{top / "tally", top / "work" / (key_of(1).hex() + ".lock")};
  fs::remove(paths[0]);
  SUBCASE("garbage") {
    for (const auto& path : paths) write_file(path, std::string(100, 'x'));
  }
  SUBCASE("FIFOs") {
    for (const auto& path : paths) REQUIRE(::mkfifo(path.c_str(), 0600) == 0);
  }
  SUBCASE("folders") {
    for (const auto& path : paths) fs::create_directory(path);
  }
  SUBCASE("files in place of folders") {
    fs::remove(top / "work");
    write_file(top / "work", "");
    write_file(path_of(1).parent_path(), "");
  }
  CHECK(get(1));
  CHECK(has(1));
  CHECK(warnings.empty());
  CHECK(no_leftovers());
}

TEST_CASE_FIXTURE(Fixture, "an entry of a newer format is a miss and is left alone") {
  REQUIRE(get(1));
  const std::string newer = seal("who knows", kFormatVersion + 1);
  write_file(path_of(1), newer);
  Store store(config);
  CHECK(get(store, 1));
  CHECK(makes.get() == 2);
  CHECK(store.counters().damaged == 0);
  CHECK(warned_once("newer version"));
  CHECK_FALSE(list(config).at(0).damaged);
  CHECK(prune(config).entries == 0);
  CHECK(read_file(path_of(1)) == newer);
}

TEST_CASE_FIXTURE(Fixture, "a cache that cannot be written gives one warning and no partial file") {
  std::string cause;
  std::function<void()> spoil;
  SUBCASE("no folder is set") {
    cause = "JITCCL_CACHE_DIR";
    spoil = [&] { config.directory.reset(); };
  }
  SUBCASE("a file is in the way") {
    cause = "Not a directory";
    spoil = [&] { config.directory = "/dev/null/cache"; };
  }
  SUBCASE("no permission") {
    cause = "Permission denied";
    spoil = [&] { ::mkdir(root.c_str(), 0555); };
  }
  SUBCASE("the disk fills during the write") {
    cause = "No space left";
    spoil = [] { faults.disk_full = true; };
  }
  SUBCASE("the process may not write so large a file") {
    cause = "File too large";
    spoil = [] {
      const rlimit limit{1, 1};
      ::setrlimit(RLIMIT_FSIZE, &limit);
    };
  }
  CHECK(as_owner_of(temp.path(), [&] {
    spoil();
    Store store(config);
    return get(store, 1) && get(store, 2) && warned_once(cause) &&
           store.counters().failed_stores == 2 &&
           root_problem(config).value().find(cause) != std::string::npos;
  }));
  CHECK(files_in(temp.path()).empty());
}

TEST_CASE_FIXTURE(Fixture, "a rename that is not yet visible still gives the bytes") {
  faults.rename_not_visible = true;
  CHECK(get(1));
  CHECK_FALSE(has(1));
  CHECK(warnings.empty());
}

}  // namespace
}  // namespace jitccl::cache
