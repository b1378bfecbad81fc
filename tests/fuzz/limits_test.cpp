#include <doctest/doctest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <functional>
#include <jitccl/error.hpp>

#include "cache/format.hpp"
#include "jit/text.hpp"
#include "runtime/bootstrap/wire.hpp"
#include "runtime/tuning/profile.hpp"
#include "runtime/tuning/warm_list.hpp"

namespace jitccl {
namespace {

/// A text of more than `limit` bytes, of which only the first page can be read without a crash.
class Unreadable {
 public:
  Unreadable(std::string_view start, std::size_t limit)
      : size_(std::max(limit, page()) + 1),
        bytes_(::mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    REQUIRE(::mprotect(bytes_, page(), PROT_READ | PROT_WRITE) == 0);
    std::memset(bytes_, ' ', page());
    start.copy(static_cast<char*>(bytes_), page());
  }
  Unreadable(const Unreadable&) = delete;
  Unreadable& operator=(const Unreadable&) = delete;
  ~Unreadable() { ::munmap(bytes_, size_); }

  [[nodiscard]] std::string_view text() const { return {static_cast<char*>(bytes_), size_}; }

 private:
  static std::size_t page() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

  std::size_t size_;
  void* bytes_;
};

/// `sound` may be followed by blanks up to the limit, and no further.
void check_limit(const std::string& sound, std::size_t limit,
                 const std::function<void(std::string_view)>& parse) {
  CAPTURE(sound);
  const std::string longest = sound + std::string(limit - sound.size(), ' ');
  CHECK_NOTHROW(parse(longest));
  CHECK_THROWS_AS(parse(longest + ' '), Error);
  CHECK_THROWS_AS(parse(Unreadable(sound, limit).text()), Error);
}

// The limits are written out, since they are the ones in the manual.

TEST_CASE("a cache entry of more than 256 MiB is refused unread") {
  CHECK(cache::kMaxEntryBytes == 256 * kMiB);
  const Unreadable file(cache::encode_entry("key", {}), 256 * kMiB);
  CHECK(cache::decode_entry("key", file.text()).condition == cache::Condition::damaged);
}

TEST_CASE("a warm list of more than 16 MiB is refused unread") {
  check_limit("# Empty\n", 16 * kMiB, [](auto list) { parse_warm_list(list, "list"); });
}

TEST_CASE("a line of a warm list has at most 64 keys, and values at most 32 deep") {
  const auto parse_with = [](const std::string& more) {
    return parse_warm_list(R"({"version":1,"arch":"sm90","op":"all_gather","algo":"write",)"
                           R"("dtype":"u8","world":2)" +
                               more + '}',
                           "list");
  };
  std::string keys;
  for (int count = 6; count < 64; ++count) keys += ",\"" + std::to_string(count) + "\":{}";
  CHECK(parse_with(keys).size() == 1);
  CHECK_THROWS_WITH_AS(parse_with(keys + R"(,"more":1)"), "list:1: a line has at most 64 keys",
                       Error);

  const auto nested = [](std::size_t depth) {
    return R"(,"more":)" + std::string(depth - 1, '[') + R"("[\"{")" + std::string(depth - 1, ']');
  };
  CHECK(parse_with(nested(32)).size() == 1);
  CHECK_THROWS_WITH_AS(parse_with(nested(33)), "list:1: values are nested more than 32 deep",
                       Error);
}

TEST_CASE("a tuning file of more than 1 MiB is refused unread") {
  check_limit(R"({"version":1,"profiles":[]})", kMiB,
              [](auto file) { tuning::parse_tuning(file, "file"); });
}

TEST_CASE("a target's name of more than 128 bytes is refused unread") {
  for (const char* target : {"sm90", "gfx942:xnack-", "sm80@sm90", "sim:sm80"}) {
    check_limit(target, 128, jit::parse_target);
  }
  check_limit("sm90", 128, jit::parse_family);
}

TEST_CASE("a value of more than 64 bytes is refused unread") {
  check_limit("8K", 64, [](auto value) { text::parse_size(value, "size"); });
  check_limit("2s", 64, [](auto value) { text::parse_duration(value, "time"); });
  check_limit("on", 64, [](auto value) { text::parse_flag(value, "flag"); });
  check_limit("7", 64, [](auto value) { text::parse_integer(value, "number", 0, 9); });
  check_limit("2x3", 64, [](auto value) { text::parse_extents(value, "shape", 0, 9); });
}

TEST_CASE("a frame of more than 33,824 bytes is refused unread") {
  const std::string largest = encode(
      bootstrap::Frame{.step = std::string(kKiB, 's'), .bytes = std::string(32 * kKiB, 'b')});
  CHECK(largest.size() == 33'824);
  CHECK(bootstrap::decode(largest));
  CHECK_FALSE(bootstrap::decode(largest + ' '));
  CHECK_FALSE(bootstrap::decode(Unreadable(largest, largest.size()).text()));
}

}  // namespace
}  // namespace jitccl
