#include "jit/target.hpp"
#include "jit/text.hpp"
#include "tests/jit/fixture.hpp"

namespace jitccl::jit {
namespace {

using namespace std::chrono_literals;

TEST_CASE("targets are read in their usual spellings, and their names read back") {
  struct Row {
    const char* text;
    Target target;
    const char* name;
  };
  for (const Row& row :
       std::initializer_list<Row>{{"sm90", {Family::sm90, "sm_90a"}, "sm90"},
                                  {" SM_90a ", {Family::sm90, "sm_90a"}, "sm90"},
                                  {"9.0", {Family::sm90, "sm_90a"}, "sm90"},
                                  {"compute_86", {Family::sm80, "sm_86"}, "sm86"},
                                  {"10.0", {Family::sm80, "sm_100"}, "sm100"},
                                  {"sm_120a", {Family::sm80, "sm_120"}, "sm120"},
                                  {"sm80@sm90", {Family::sm80, "sm_90"}, "sm80@sm90"},
                                  {"gfx942:sramecc+:xnack-", {Family::gfx942, "gfx942"}, "gfx942"},
                                  {"GFX1250", {Family::gfx1250, "gfx1250"}, "gfx1250"}}) {
    CAPTURE(row.text);
    CHECK(parse_target(row.text) == row.target);
    CHECK(row.target.name() == row.name);
    CHECK(parse_target(row.name) == row.target);
  }
  CHECK(parse_target("8.9") == parse_target("sm89"));
  CHECK(parse_target("gfx942:xnack+") == parse_target("gfx942"));
  CHECK(with_family(parse_target("sm80@sm90"), Family::sm90) == parse_target("sm90"));
  for (const Family family : kFamilies) CHECK(parse_family(name(family)) == family);
}

TEST_CASE("Ada and Blackwell multiply fp8, and Blackwell has dependent launch") {
  for (const auto& [name, has_fp8, has_pdl] : {std::tuple("sm80", false, false),
                                               {"sm86", false, false},
                                               {"sm87", false, false},
                                               {"sm89", true, false},
                                               {"sm80@sm90", true, true},
                                               {"sm100", true, true},
                                               {"sm120", true, true}}) {
    INFO(std::string(name));
    const Capabilities own = parse_target(name).capabilities();
    CHECK(own.has_fp8_gemm == has_fp8);
    CHECK(own.has_pdl == has_pdl);
  }
  CHECK(parse_target("sm103").shared_bytes() == 227 * 1024);
  CHECK(parse_target("sm120").shared_bytes() == 99 * 1024);
}

TEST_CASE("any other target is an error that lists what is supported") {
  const auto refused = [](const auto& call) {
    check_error(call, ErrorCode::unsupported, {"sm80", "sm90", "gfx942", "gfx1250"});
  };
  for (const char* text :
       {"", "sm", "sm75", "sm91", "sm999", "sm80a", "gfx90a", "gfx951", "gfx9420", "@", "sm90@sm80",
        "sm80@gfx942", "sm86@sm90", "9..0", "\xff\n"}) {
    CAPTURE(text);
    refused([&] { parse_target(text); });
  }
  refused([] { parse_target(std::string(1 << 20, '9')); });
  refused([] { parse_target("7.5"); });
}

TEST_CASE("sizes, times, flags and numbers are read as people type them") {
  CHECK(text::parse_size("4096", "x") == 4096);
  CHECK(text::parse_size(" 8 KiB ", "x") == 8192);
  CHECK(text::parse_size("1.5MB", "x") == 3 << 19);
  CHECK(text::parse_size("2g", "x") == std::uint64_t{2} << 30);
  CHECK(text::parse_size("18446744073709551615", "x") == UINT64_MAX);
  CHECK(text::parse_duration("60", "x") == 60s);
  CHECK(text::parse_duration("0.3s", "x") == 300ms);
  CHECK(text::parse_duration("0.1ms", "x") == 1ms);
  CHECK(text::parse_duration("2m", "x") == 2min);
  CHECK(text::parse_flag("Yes", "x"));
  CHECK_FALSE(text::parse_flag("OFF", "x"));
  CHECK(text::parse_integer(" +8", "x", 1, 8) == 8);
  CHECK(text::fold("All-Reduce") == text::fold("all_reduce"));
  CHECK(text::format_size(512) == "512 B");
  CHECK(text::format_size(3 << 19) == "1.5 MiB");
  CHECK(text::format_duration(250ms) == "250 ms");
  CHECK(text::format_duration(60s) == "60 s");
}

TEST_CASE("a bad value is an error that names the setting and the text") {
  const auto refused = [](auto parse, std::initializer_list<const char*> values) {
    for (const char* value : values) {
      check_error([&] { parse(value, "--it"); }, ErrorCode::invalid_argument, {"--it", value});
    }
  };
  refused(text::parse_size, {"", "-1", "K", "1.5", "1.2.3K", "8X", "8k|kb", "16777216T", "nan"});
  refused(text::parse_duration, {"0", "-1s", "inf", "5 days", "99999999999h"});
  refused(text::parse_flag, {"", "2", "-1", "maybe"});
  refused([](auto value, auto what) { text::parse_integer(value, what, 1, 8); },
          {"", "0", "9", "2x", "1.0", "99999999999999999999"});
  check_error([] { text::parse_size(std::string(1 << 20, '0'), "x"); }, ErrorCode::invalid_argument,
              {"...'"});
}

}  // namespace
}  // namespace jitccl::jit
