#include <doctest/doctest.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/cache/fixture.hpp"
#include "tests/support/skip.hpp"

namespace jitccl::cache {
namespace {

constexpr uid_t kAlice = 61001;
constexpr uid_t kBob = 61002;
constexpr gid_t kTeam = 61000;

TEST_CASE_FIXTURE(Fixture, "what others can write is not trusted, at any level") {
  REQUIRE(get(1));
  for (fs::path path = path_of(1); path != temp.path(); path = path.parent_path()) {
    for (const auto right : {fs::perms::others_write, fs::perms::group_write}) {
      CAPTURE(path);
      fs::permissions(path, right, fs::perm_options::add);
      warnings.clear();
      config.trust_group = false;
      CHECK_FALSE(has(1));
      CHECK(warned_once(path.string() + " is not trusted"));
      config.trust_group = true;
      CHECK(has(1) == (right == fs::perms::group_write));
      fs::permissions(path, right, fs::perm_options::remove);
    }
  }
}

TEST_CASE_FIXTURE(Fixture, "an untrusted root is neither written nor cleared") {
  fs::create_directory(root);
  fs::permissions(root, fs::perms::all | fs::perms::sticky_bit);
  Store store(config);
  CHECK(get(store, 1));
  CHECK(get(store, 2));
  CHECK(warned_once("anyone can write"));
  CHECK(root_problem(config));
  CHECK_THROWS_AS(clear(config), fs::filesystem_error);
  CHECK(fs::is_empty(root));
}

TEST_CASE_FIXTURE(Fixture, "an untrusted entry in a trusted root is replaced") {
  REQUIRE(get(1));
  fs::permissions(path_of(1), fs::perms::all);
  CHECK(list(config).at(0).damaged);
  CHECK(get(1));
  CHECK(get(1));
  CHECK(makes.get() == 2);
}

TEST_CASE_FIXTURE(Fixture, "the umask is respected, but never lets others write") {
  mode_t forbidden = 022;
  SUBCASE("umask 000") { ::umask(0); }
  SUBCASE("umask 077") {
    ::umask(077);
    forbidden = 077;
  }
  config.directory = root / "below";
  REQUIRE(get(1));
  for (const auto& item : fs::recursive_directory_iterator(temp.path())) {
    CHECK((static_cast<mode_t>(item.status().permissions()) & forbidden) == 0);
  }
}

struct Users : Fixture {
  /// Opens the temporary folder to other users, if this process can become them.
  [[nodiscard]] bool available() const {
    fs::permissions(temp.path(), fs::perms::others_exec, fs::perm_options::add);
    if (as_user(kAlice, {kTeam}, [] { return true; })) return true;
    test::skip("only root can act as other users");
    return false;
  }
};

TEST_SUITE("users") {
  TEST_CASE_FIXTURE(Users, "what a stranger owns is not trusted, at any level") {
    if (!available()) return;
    REQUIRE(get(1));
    for (fs::path path = path_of(1); path != temp.path(); path = path.parent_path()) {
      CAPTURE(path);
      REQUIRE(::chown(path.c_str(), kAlice, kAlice) == 0);
      for (const bool trust_group : {false, true}) {
        warnings.clear();
        config.trust_group = trust_group;
        CHECK_FALSE(has(1));
        CHECK(warned_once("belongs to user 61001"));
      }
      REQUIRE(::chown(path.c_str(), 0, 0) == 0);
    }
  }

  TEST_CASE_FIXTURE(Users, "a cache warmed by root serves other users") {
    if (!available()) return;
    REQUIRE(get(1));
    SUBCASE("as their own root") {}
    SUBCASE("as a read-only root") {
      config.directory.reset();
      config.read_only = {root};
    }
    CHECK(as_user(kAlice, {}, [&] {
      return get(1) && Store(config).find_any(key_of(1).content) && warnings.empty();
    }));
    CHECK(makes.get() == 1);
  }

  TEST_CASE_FIXTURE(Users, "what may not be read is told apart from what is not there") {
    if (!available()) return;
    REQUIRE(get(1));
    const auto is_reported = [&](bool has_entry) {
      return as_user(kAlice, {}, [&] {
        const auto obstacle = Store(config).find_obstacle(key_of(1).content);
        return obstacle && obstacle->root == root && obstacle->has_entry == has_entry &&
               obstacle->reason.ends_with("Permission denied");
      });
    };
    CHECK_FALSE(Store(config).find_obstacle(key_of(1).content));
    fs::permissions(path_of(1), fs::perms::owner_read);
    CHECK(is_reported(/*has_entry=*/true));
    fs::permissions(root, fs::perms::owner_all);
    CHECK(is_reported(/*has_entry=*/false));
  }

  TEST_CASE_FIXTURE(Users, "a group shares a cache, but only by choice") {
    if (!available()) return;
    fs::create_directory(root);
    REQUIRE(::chown(root.c_str(), 0, kTeam) == 0);
    REQUIRE(::chmod(root.c_str(), 0775) == 0);
    config.trust_group = true;
    CHECK(as_user(kAlice, {kTeam}, [&] { return get(1) && warnings.empty(); }));
    CHECK(as_user(kBob, {kTeam}, [&] { return get(1) && get(2) && warnings.empty(); }));
    CHECK(makes.get() == 2);
    CHECK(as_user(kBob, {}, [&] { return !has(1) && warned_once("not in its group"); }));
    CHECK(as_user(kBob, {kTeam}, [&] {
      config.trust_group = false;
      return !has(1) && warned_once("JITCCL_CACHE_TRUST_GROUP");
    }));
    CHECK(as_user(kAlice, {kTeam}, [&] { return clear(config).entries == 2; }));
  }
}

}  // namespace
}  // namespace jitccl::cache
