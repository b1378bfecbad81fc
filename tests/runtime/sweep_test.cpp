#include "tools/harness/sweep.hpp"

#include <cmath>
#include <set>

#include "tests/runtime/device_test.hpp"
#include "tools/harness/stopwatch.hpp"

namespace jitccl::test {
namespace {

using enum Algorithm;
using harness::Series;
using tuning::Effort;
using tuning::Verdict;

/// Tells the times that a test makes up, and runs the calls only if it has a `real` stopwatch.
struct Script final : tuning::Stopwatch {
  void load(std::size_t size) override {
    bytes = size;
    if (real) real->load(size);
  }
  double time(const Choice& choice, Effort effort) override { return us(choice, effort, bytes); }
  bool gives_right_results(const Choice& choice) override {
    return real ? real->gives_right_results(choice) : choice.algorithm != faulty;
  }

  std::function<double(const Choice&, Effort, std::size_t)> us;
  Algorithm faulty = automatic;
  std::unique_ptr<tuning::Stopwatch> real;
  std::size_t bytes = 0;
};

/// The built-in choice here is push with 512 threads.
Verdict search(Script& script, const tuning::Space& space = {}) {
  return tuning::Search(operation(Op::all_reduce), {.world = 2, .max_blocks = 64},
                        BufferKind::plain, space, script)
      .at(256 * kKiB);
}

double favouring_write(const Choice& choice, Effort /*effort*/, std::size_t /*bytes*/) {
  return choice.algorithm == Algorithm::write && choice.threads == 192 ? 5 : 10;
}

}  // namespace

TEST_SUITE_BEGIN("host");

TEST_CASE("the search finds the best algorithm, threads and blocks") {
  Script script;
  script.us = [](const Choice& choice, Effort, std::size_t) {
    if (choice.algorithm != one_stage) return 10.0;
    return choice.threads != 160 ? 9.0 : 5 + std::abs(choice.max_blocks - 16) / 64.0;
  };
  const Verdict verdict = search(script);
  REQUIRE(verdict.winner);
  CHECK(verdict.winner->choice == Choice{one_stage, 160, 16});
  std::set<int> tried;
  for (const auto& sample : verdict.samples) tried.insert(sample.choice.threads);
  for (const int threads : {96, 160, 288}) CHECK(tried.contains(threads));
}

TEST_CASE("a narrow, lucky or wrong win does not replace the built-in choice") {
  Script script;
  SUBCASE("narrow") {
    script.us = [](const Choice& choice, Effort, std::size_t) {
      return choice.algorithm == push ? 10 : 9.8;
    };
  }
  SUBCASE("lucky") {
    script.us = [](const Choice& choice, Effort effort, std::size_t) {
      return choice.algorithm != push && effort == Effort::quick ? 5 : 10;
    };
  }
  SUBCASE("wrong") {
    script.us = favouring_write;
    script.faulty = Algorithm::write;
  }
  const Verdict verdict = search(script, {.threads = {192, 512}});
  CHECK(!verdict.winner);
  CHECK(verdict.wrong.empty() == (script.faulty == automatic));
}

TEST_CASE("named candidates are all timed, however slow") {
  Script script;
  script.us = [](const Choice& choice, Effort, std::size_t) {
    return choice.algorithm == push ? 1 : 100;
  };
  CHECK(search(script, {{two_stage}, {96, 288}, {2, 4, 8}}).samples.size() == 1 + 2 * 3);
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("device");

TEST_CASE("a sweep outlives a candidate that fails on one rank") {
  NEEDS_DEVICE();
  const Operation& op = operation(Op::all_reduce);
  std::vector<Series> all{{&op, BufferKind::plain}, {&op, BufferKind::registered}};
  std::vector<harness::Setback> setbacks;
  const auto make_stopwatch = [&](Rank& rank, const Series& series) {
    auto script = std::make_unique<Script>();
    script->real =
        std::make_unique<harness::DeviceStopwatch>(rank, op, DType::bf16, series.buffer_kind);
    const bool is_faulty = rank.index() == 1 && series.buffer_kind == BufferKind::plain;
    script->us = [&rank, is_faulty](const Choice& choice, Effort effort, std::size_t bytes) {
      if (is_faulty && choice.algorithm == two_stage && bytes == 2 * kKiB) {
        throw Error(ErrorCode::timeout, "injected");
      }
      rank.barrier();
      return favouring_write(choice, effort, bytes);
    };
    return script;
  };
  run_sweep({.sizes = {kKiB, 2 * kKiB, 4 * kKiB},
             .space = {.threads = {192, 512}},
             .start = [](const auto& body) { harness::run_ranks(setup(2), body); },
             .make_stopwatch = make_stopwatch,
             .on_verdict = [](const Rank&, const Series&) {},
             .on_setback = [&](const auto& setback) { setbacks.push_back(setback); }},
            all);

  REQUIRE(setbacks.size() == 1);
  CHECK(setbacks[0].error == "injected");
  CHECK(setbacks[0].bytes == 2 * kKiB);
  CHECK(all[0].broken == std::vector{two_stage});
  for (const Series& series : all) {
    REQUIRE(series.verdicts.size() == 3);
    for (const Verdict& verdict : series.verdicts) {
      CHECK(verdict.wrong.empty());
      REQUIRE(verdict.winner);
      CHECK(verdict.winner->choice.algorithm == Algorithm::write);
    }
    const auto findings = findings_of(series.verdicts, series.buffer_kind, /*open_ended=*/true);
    CHECK(findings.front().min_bytes == 0);
    CHECK(findings[1].min_bytes == kKiB + 1);
    CHECK(findings.back().max_bytes == kAnySize);
  }
}

TEST_SUITE_END();

}  // namespace jitccl::test
