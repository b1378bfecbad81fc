#include "tests/fuzz/parsers.hpp"

#include <algorithm>
#include <array>
#include <jitccl/error.hpp>
#include <limits>
#include <stdexcept>
#include <utility>

#include "cache/format.hpp"
#include "jit/text.hpp"
#include "runtime/bootstrap/wire.hpp"
#include "runtime/tuning/merge.hpp"
#include "runtime/tuning/warm_list.hpp"
#include "tests/fixtures/fixtures.hpp"

namespace jitccl::fuzz {
namespace {

using Seeds = std::vector<std::string>;

/// An error quotes only a little of the input.
constexpr std::size_t kMaxMessageBytes = 2048;

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(std::string("it is not so that ") + property);
}

/// What `parse` returns, or nothing if it throws an Error with this code and this start.
template <class Parse>
auto attempt(ErrorCode code, std::string_view start, Parse parse)
    -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(error.code() == code, "a refusal has the parser's code");
    require(message.starts_with(start), "a refusal names its source");
    require(message.size() <= kMaxMessageBytes, "a refusal is short");
    return std::nullopt;
  }
}

template <class Parse>
auto attempt(Parse parse) {
  return attempt(ErrorCode::invalid_argument, "input:", parse);
}

bool check_entry_file(std::string_view key, std::string_view file) {
  if (const auto envelope = cache::unseal(file)) {
    require(cache::seal(envelope->body, envelope->version) == file, "an envelope round-trips");
  }
  const auto [condition, entry] = cache::decode_entry(key, file);
  if (condition != cache::Condition::good) {
    require(entry.bytes.empty() && entry.labels.empty(), "a refused entry is empty");
    return false;
  }
  const cache::Entry again = cache::decode_entry(key, cache::encode_entry(key, entry)).entry;
  require(again.bytes == entry.bytes && again.labels == entry.labels, "an entry round-trips");
  require(cache::decode_entry("another", file).condition == cache::Condition::damaged,
          "an entry serves its own key alone");
  return true;
}

bool check_cache_entry(std::string_view input) {
  const std::string key = test::kFixtureKey.hex();
  // No mutation gets past a checksum, so the input is also tried as the body of a sound envelope.
  const bool as_body = check_entry_file(key, cache::seal(input));
  return check_entry_file(key, input) || as_body;
}

Seeds cache_entry_seeds() {
  const std::string file = test::read_fixture("v1.entry");
  const std::string empty = cache::encode_entry(test::kFixtureKey.hex(), {});
  return {file, std::string(cache::unseal(file)->body), std::string(cache::unseal(empty)->body)};
}

bool check_warm_list(std::string_view input) {
  const auto items = attempt([&] { return parse_warm_list(input, "input"); });
  if (!items) return false;
  std::string lines;
  for (const WarmItem& item : *items) lines += format_warm_item(item) + '\n';
  require(std::ranges::count(lines, '\n') == std::ssize(*items), "an item takes one line");
  require(parse_warm_list(lines, "rewritten") == *items, "a list round-trips");
  return true;
}

Seeds warm_list_seeds() {
  Seeds seeds{
      "\xEF\xBB\xBF// By hand\r\n"
      R"({"Version":"1","ARCH":"9.0","op":"All-Reduce","algo":"ll",)"
      "\r\n"
      R"("dtype":"half","reduce":"mean","world":8.0,"other":[{"a":null}]})"};
  const std::string lists = test::read_fixture("v1.list") + test::read_fixture("v2.list");
  for (std::string_view rest = lists; !rest.empty();) seeds.emplace_back(text::take_line(rest));
  return seeds;
}

bool same_rule(const TunedRule& a, const TunedRule& b) {
  return a.choice() == b.choice() && a.min_bytes == b.min_bytes && a.max_bytes == b.max_bytes &&
         a.buffer_kinds == b.buffer_kinds && a.product == b.product;
}

void check_rules(const tuning::Profile& profile) {
  for (const auto& [op, rules] : profile.rules) {
    for (const TunedRule& rule : rules) {
      require(rule.min_bytes <= rule.max_bytes && rule.buffer_kinds != 0,
              "a rule admits some call");
      const tuning::Node node = tuning::parse_document(tuning::format_rule(rule), "rewritten");
      const auto again = tuning::read_rule(node, *op, profile.machine.family, "rewritten");
      require(again && same_rule(*again, rule), "a rule round-trips");
    }
  }
}

/// `tune` edits the text in place, so any file that is read must survive that.
void check_merge(std::string_view input, const tuning::Tuning& before) {
  const tuning::Machine machine =
      before.profiles.empty() ? tuning::Machine{.device = "GPU"} : before.profiles[0].machine;
  const Operation& op = operation(Op::all_reduce);
  const Choice choice{Algorithm::two_stage, 256, 7};
  const std::array findings{tuning::Finding{BufferKind::plain, 4097, 8192, choice}};
  const auto after = tuning::parse_tuning(merge(input, "input", machine, op, findings), "merged");
  require(after.find(machine)->rules.at(&op).back().choice() == choice, "a merge adds its rule");
  for (const tuning::Profile& profile : before.profiles) {
    for (const auto& [other, rules] : profile.rules) {
      if (profile.machine == machine && other == &op) continue;
      require(std::ranges::equal(rules, after.find(profile.machine)->rules.at(other), same_rule),
              "a merge keeps the other rules");
    }
  }
}

bool check_tuning(std::string_view input) {
  const auto parsed = attempt([&] { return tuning::parse_tuning(input, "input"); });
  if (!parsed) return false;
  for (const tuning::Profile& profile : parsed->profiles) check_rules(profile);
  // A merge may split each rule in three, and is refused if that makes too many.
  if (std::ranges::count(input, '{') < static_cast<int>(tuning::kMaxRules / 3)) {
    check_merge(input, *parsed);
  }
  return true;
}

Seeds tuning_seeds() {
  const std::string edited =
      "/* By hand */ {\"Version\": \"1\", \"profiles\": [{ # one\r\n"
      R"("device": "A\u00e9", "family": "gfx942", "placement": "shared", "operations": {)"
      R"("all-reduce": [{"algorithm": "ll", "threads": 64, "blocks": 1, "note": "\""}, // two)"
      "\n"
      R"({"later": null},], "other": 1}, "world": 2.0},],})";
  return {test::read_fixture("v1.tuning.json"), edited, R"({"version":1,"profiles":[]})"};
}

bool check_target(std::string_view input) {
  const auto read = [&](auto parse) {
    return attempt(ErrorCode::unsupported, "The ", [&] { return parse(input); });
  };
  const auto target = read(jit::parse_target);
  if (target) require(jit::parse_target(target->name()) == *target, "a target round-trips");
  if (const auto family = read(jit::parse_family)) {
    require(jit::parse_family(name(*family)) == *family, "a family round-trips");
    require(target && target->family == *family, "a family names a target of its own");
  }
  return target.has_value();
}

Seeds target_seeds() {
  return {"sm80",      "SM_90a",  "9.0",        "compute_100f",
          "sm80@sm90", "gfx1250", "sim:gfx942", "gfx942:sramecc+:xnack-"};
}

bool check_words(std::string_view input) {
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  const auto size = attempt([&] { return text::parse_size(input, "input"); });
  if (size) require(text::parse_size(std::to_string(*size), "") == *size, "a size round-trips");
  const auto in = [&](const char* unit) {
    return attempt([&] { return text::parse_size(std::string(input) + unit, "input"); });
  };
  require(in(" b    ") == in(" bytes"), "the spellings of a unit read alike");

  const auto time = attempt([&] { return text::parse_duration(input, "input"); });
  if (time) {
    require(text::parse_duration(text::format_duration(*time), "") == *time, "a time round-trips");
  }
  const auto number = attempt([&] { return text::parse_integer(input, "input", -9, kMost); });
  if (number) {
    require(text::parse_integer(std::to_string(*number), "", -9, kMost) == *number,
            "a number round-trips");
    require(!size || std::cmp_equal(*size, *number), "a size with no unit is its number");
  }
  const auto extents = attempt([&] { return text::parse_extents(input, "input", 1, 9999); });
  if (extents) {
    std::string shape;
    for (const std::size_t side : *extents) shape += 'x' + std::to_string(side);
    require(text::parse_extents(shape.substr(1), "", 1, 9999) == *extents, "a shape round-trips");
  }
  const auto flag = attempt([&] { return text::parse_flag(input, "input"); });
  if (flag && number) require(*number == (*flag ? 1 : 0), "a flag agrees with its number");

  require(text::fold(text::fold(input)) == text::fold(text::trim(input)), "folding is final");
  const auto lines = attempt([&] { return text::read_utf8(input, "input"); });
  require(!lines || lines->find('\r') == std::string::npos, "lines of text end in LF");
  require(std::ranges::none_of(text::quote(input), [](unsigned char c) { return c < ' '; }),
          "a quotation has no control characters");
  return size || time || number || extents || flag;
}

Seeds word_seeds() {
  return {"4096",  " 8 KiB", "1.5MB", "16777215t", "18446744073709551615", "2.5s", "500ms",
          "1hour", "+7",     "-1",    "True",      "128x8192*2",           "off",  "0"};
}

bool check_frame(std::string_view input) {
  using bootstrap::kMaxWorld;
  const auto frame = bootstrap::decode(input);
  if (!frame) return false;
  if (frame->version != bootstrap::kWireVersion) {
    require(encode(*frame) == encode(bootstrap::Frame{.version = frame->version}),
            "of another version, nothing else is read");
    return true;
  }
  require(encode(*frame) == input, "a frame round-trips");
  require(frame->kind <= bootstrap::FrameKind::failure, "a frame's kind is known");
  require(frame->rank >= 0 && frame->rank < kMaxWorld && frame->ranks >> kMaxWorld == 0 &&
              frame->world >= 1 && frame->world <= kMaxWorld,
          "a frame's ranks can index a world");
  // In the C interface, zero is success.
  require(static_cast<int>(to_error(*frame).code()) > 0, "a frame's code is a failure's");
  return true;
}

Seeds frame_seeds() {
  using bootstrap::Frame;
  using Kind = bootstrap::FrameKind;
  return {encode(Frame{.kind = Kind::hello, .rank = 2, .world = 3}),
          encode(Frame{.kind = Kind::roster, .ranks = 0b101}),
          encode(Frame{.kind = Kind::link, .rank = 7}),
          encode(Frame{.kind = Kind::message, .ranks = 3, .step = "allocate", .bytes = "handle"}),
          encode(bootstrap::to_failure(Error(ErrorCode::timeout, "late", 5), 0))};
}

constexpr std::array kParsers{Parser{"cache_entry", check_cache_entry, cache_entry_seeds},
                              Parser{"warm_list", check_warm_list, warm_list_seeds},
                              Parser{"tuning", check_tuning, tuning_seeds},
                              Parser{"target", check_target, target_seeds},
                              Parser{"words", check_words, word_seeds},
                              Parser{"frame", check_frame, frame_seeds}};

}  // namespace

std::span<const Parser> parsers() { return kParsers; }

}  // namespace jitccl::fuzz
