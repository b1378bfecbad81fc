// Takes each barrier, release and acquire out of the templates in turn. The simulator must notice.

#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "tests/sim/scenarios.hpp"
#include "tests/sim/sites.hpp"

namespace {

constexpr int kNoSite = -1;
int omitted_site = kNoSite;
std::set<int> reached_sites;

}  // namespace

/// Kernels call this, one thread at a time.
extern "C" bool jitccl_keeps_site(int site) {
  reached_sites.insert(site);
  return site != omitted_site;
}

namespace jitccl::test {
namespace {

using harness::Batch;
using harness::Rank;

/// A round is one schedule. A mutant gets many more than it should need.
constexpr int kIntactRounds = 30;
constexpr int kIntactGemmRounds = 4;
constexpr int kMutantRounds = 600;

/// Small blocks, since a thread costs the same whether it has data or not.
void shrink_grids(Rank& rank) {
  for (const Operation* op : operations(Kind::collective)) {
    for (const AlgorithmRow& method : op->algorithms) {
      rank.engine.topology.tuned_rules[op].emplace_back(Choice{method.algorithm, 64, 2});
    }
  }
}

/// What is amiss with the way in which a quarrel fails, if anything is.
std::string mistake_in_quarrel(Rank& rank, Batch& batch, int rounds) {
  const std::size_t call = rank.index() == 0 ? 1 : 0;
  batch.run(1);
  const Queue::Replay replay = rank.queue->capture([&] { batch.enqueue(call, rank.stream); });
  batch.load(2);
  try {
    replay();
    rank.comm.synchronize(rank.stream);
    return "the ranks were not told that they disagree";
  } catch (const Error& error) {
    if (error.code() != ErrorCode::mismatch) return error.what();
  }
  for (int round = 0; round < rounds; ++round, replay()) {
    for (const harness::Mistake& mistake : batch.verify_poison()) {
      if (mistake.call == call) return mistake.text;
    }
  }
  return "";
}

/// The first thing that goes wrong, if anything does.
std::optional<std::string> symptom(const harness::Setup& setup, const Scenario& scenario,
                                   int rounds) {
  std::vector<std::string> mistakes(setup.world);
  const auto body = [&](Rank& rank) {
    shrink_grids(rank);
    Batch batch(rank, scenario.calls);
    if (scenario.is_quarrel) {
      mistakes[rank.index()] = mistake_in_quarrel(rank, batch, rounds);
      return;
    }
    const auto side = rank.comm.make_stream();
    for (int round = 1; round <= rounds; ++round) {
      batch.load(round);
      scenario.script(rank, batch, side.get());
      const auto found = batch.verify();
      if (!found.empty())
        mistakes[rank.index()] = fmt::format("round {}: {}", round, found[0].text);
      if (std::ranges::max(rank.gather(static_cast<double>(found.size()))) != 0) return;
    }
  };
  try {
    harness::run_ranks(setup, body);
  } catch (const Error& error) {
    constexpr std::array kSymptoms{ErrorCode::timeout, ErrorCode::mismatch, ErrorCode::device,
                                   ErrorCode::invalid_argument};
    if (std::ranges::count(kSymptoms, error.code()) == 0) throw;
    return error.what();
  }
  const std::string mistake = std::ranges::max(mistakes);
  return mistake.empty() ? std::nullopt : std::optional(mistake);
}

}  // namespace

TEST_SUITE_BEGIN("mutation");

TEST_CASE("the scan finds uses, nested ones too, and leaves declarations and comments alone") {
  const Instrumented result = instrument({{"abi.cuh", ""},
                                          {"arch/any.cuh", "block_sync();\n"},
                                          {"op.cuh",
                                           "bool barrier(Phase phase);  // then block_sync()\n"
                                           "return team.barrier(at(1), Ordering::release);\n"
                                           "barriers = x::load_acquire(&flag);\n"}});
  REQUIRE(result.sites.size() == 3);
  CHECK(result.sites[1].line == 3);
  CHECK(result.templates.at("op.cuh") ==
        "bool barrier(Phase phase);  // then block_sync()\n"
        "return (jitccl_keeps_site(0) ? team.barrier(at(1), "
        "(jitccl_keeps_site(2) ? Ordering::release : Ordering::relaxed)) : true);\n"
        "barriers = (jitccl_keeps_site(1) ? x::load_acquire(&flag) : "
        "jitccl::load_relaxed(&flag));\n");
}

TEST_CASE("the simulator catches the loss of every barrier, release and acquire") {
  const Instrumented instrumented = instrument(jit::embedded_templates());
  REQUIRE_FALSE(instrumented.sites.empty());
  harness::Setup setup{
      3, settings_for({.workspace_bytes = 4 * kMiB, .timeout = std::chrono::seconds(20)})};
  setup.settings.device = "sim:sm90";  // The one family whose kernels overlap.
  setup.settings.jit.templates = instrumented.templates;
  INFO("JITCCL_SIM_SEED=", setup.settings.sim_seed);

  std::multimap<int, Scenario> scenarios_by_site;
  for (const Scenario& scenario : scenarios()) {
    omitted_site = kNoSite;
    reached_sites.clear();
    const auto seen = symptom(
        setup, scenario, scenario.file.starts_with("gemm/") ? kIntactGemmRounds : kIntactRounds);
    REQUIRE_MESSAGE(!seen, "with nothing taken away from ", scenario.file, ": ", *seen);
    for (const int site : reached_sites) {
      if (instrumented.sites[site].file == scenario.file) scenarios_by_site.emplace(site, scenario);
    }
  }

  // A hang is no deadlock while some rank's host is free, so it lasts until the deadline.
  setup.settings.timeout = std::chrono::seconds(1);
  for (omitted_site = 0; omitted_site < std::ssize(instrumented.sites); ++omitted_site) {
    const Site& site = instrumented.sites[omitted_site];
    INFO(fmt::format("without {} at {}:{}", site.text, site.file, site.line));
    const auto [first, last] = scenarios_by_site.equal_range(omitted_site);
    CHECK_MESSAGE((first != last), "no scenario of this file reaches it; add a row to scenarios()");
    std::optional<std::string> seen;
    // Every scenario gets a short try first, as most sites are needed by only one of them.
    for (const int rounds : {kIntactRounds, kMutantRounds}) {
      for (auto scenario = first; scenario != last && !seen; ++scenario) {
        seen = symptom(setup, scenario->second, rounds);
      }
    }
    CHECK_MESSAGE(seen.has_value(), seen.value_or("nothing went wrong"));
  }
}

TEST_CASE("on the AMD families too, it catches a main loop that does not wait for its copies") {
  const Instrumented instrumented = instrument(jit::embedded_templates());
  const auto wait = std::ranges::find(instrumented.sites,
                                      "copies.await_copies(Pending<kStages - 2>{})", &Site::text);
  REQUIRE(wait != instrumented.sites.end());
  Scenario scenario{wait->file, gemms(Op::gemm)};
  scenario.calls[0].gemm = {.shape = {8, 8, 136}, .tiling = {.m = 64, .n = 64, .stages = 2}};
  for (const char* device : {"sim:gfx942", "sim:gfx1250"}) {
    harness::Setup setup{1, settings_for({.device = device, .workspace_bytes = 4 * kMiB})};
    setup.settings.jit.templates = instrumented.templates;
    omitted_site = kNoSite;
    CHECK_MESSAGE(!symptom(setup, scenario, 1), device);
    omitted_site = static_cast<int>(wait - instrumented.sites.begin());
    CHECK_MESSAGE(symptom(setup, scenario, 1), device);
  }
}

TEST_CASE("it catches a bank conflict on gfx942") {
  harness::Setup setup{1, settings_for({.device = "sim:gfx942", .workspace_bytes = 4 * kMiB})};
  std::string& tiles = setup.settings.jit.templates.at("gemm/tiles.cuh");
  const std::string_view swizzle = "row / 2 % 4";
  tiles.replace(tiles.find(swizzle), swizzle.size(), "0");
  CHECK(symptom(setup, {"", gemms(Op::gemm)}, 1).value_or("").find("bank conflict") !=
        std::string::npos);
}

TEST_SUITE_END();

}  // namespace jitccl::test
