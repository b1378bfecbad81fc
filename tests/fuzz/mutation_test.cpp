// A short, repeatable run of the checks that tools/fuzz.sh runs for longer.

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

#include "runtime/bootstrap/wire.hpp"
#include "tests/fuzz/parsers.hpp"

namespace jitccl::fuzz {
namespace {

using namespace std::string_view_literals;

constexpr int kInputs = 10'000;
constexpr std::array kTokens{"\0"sv,   "\0\0\0\0"sv, "\xFF\xFF\xFF\xFF"sv,
                             "\xC3"sv, "\r"sv,       "\xEF\xBB\xBF"sv,
                             "\n"sv,   "\\"sv,       "\\ud800"sv,
                             "/*"sv,   "#"sv,        ","sv,
                             "[]"sv,   "{}"sv,       "null"sv,
                             "-"sv,    "0"sv,        "18446744073709551616"sv,
                             ".5"sv,   "1e999"sv,    " "sv};

class Mutator {
 public:
  explicit Mutator(std::vector<std::string> seeds) : seeds_(std::move(seeds)) {}

  std::string next() {
    std::string input = seeds_[below(seeds_.size())];
    do change(input);
    while (below(2) == 0);
    return input;
  }

 private:
  std::size_t below(std::size_t bound) { return random_() % bound; }

  void change(std::string& input) {
    const std::size_t at = below(input.size() + 1);
    const std::string_view other = seeds_[below(seeds_.size())];
    const std::string_view token = kTokens.at(below(kTokens.size()));
    const std::size_t from = below(other.size() + 1);
    const std::size_t length = 1 + below(16);
    switch (below(7)) {
      case 0:
        if (at < input.size()) input[at] = static_cast<char>(input[at] ^ (1 << below(8)));
        break;
      case 1:
        input.erase(at, length);
        break;
      case 2:
        input.resize(at);
        break;
      case 3:
        input.insert(at, token);
        break;
      case 4:
        input.replace(at, token.size(), token);
        break;
      case 5:
        input.insert(at, other.substr(from, length));
        break;
      default:
        input.replace(at, std::string::npos, other.substr(from));
    }
  }

  std::vector<std::string> seeds_;
  std::minstd_rand random_{1};  // NOLINT(bugprone-random-generator-seed): so that a failure repeats
};

bool accepts(const Parser& parser, const std::string& input) {
  try {
    return parser.check(input);
  } catch (const std::exception& error) {
    FAIL(fmt::format("{}: {}, for {:?}", parser.name, error.what(), input));
    return false;
  }
}

TEST_CASE("each parser keeps its properties on mutated input") {
  for (const Parser& parser : parsers()) {
    CAPTURE(std::string(parser.name));
    for (const std::string& seed : parser.seeds()) {
      CAPTURE(seed);
      CHECK(accepts(parser, seed));
    }
    Mutator mutator(parser.seeds());
    int accepted = 0;
    for (int count = 0; count < kInputs; ++count) {
      if (accepts(parser, mutator.next())) ++accepted;
    }
    fmt::print("{}: {} of {} accepted\n", parser.name, accepted, kInputs);
    // Otherwise the round trips, or the refusals, would go untested.
    CHECK(accepted > kInputs / 100);
    CHECK(accepted < kInputs * 9 / 10);
  }
}

TEST_CASE("inputs that would break a property if they were accepted are refused") {
  const std::array<std::pair<std::string_view, std::string>, 4> inputs{{
      {"target", "gfx942:xnack-@sm90"},
      {"words", "1.5 bytes"},
      {"frame",
       encode(bootstrap::Frame{.kind = bootstrap::FrameKind::failure, .code = ErrorCode{0}})},
      {"warm_list", R"({"version":1,"arch":"sm80","op":"gemm","algo":"unfused","dtype":"f16",)"
                    R"("output_dtype":"f32","layout":"nk","tile":"128x128x64","stages":3,)"
                    R"("cluster":1,"world":1})"},
  }};
  for (const auto& [name, input] : inputs) {
    CHECK_FALSE(accepts(*std::ranges::find(parsers(), name, &Parser::name), input));
  }
}

}  // namespace
}  // namespace jitccl::fuzz
