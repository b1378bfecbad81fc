#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "runtime/timeline/trace.hpp"
#include "tests/runtime/gemm_test.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::test {
namespace {

using nlohmann::json;
constexpr u32 kCollective = 1;
constexpr u32 kProduct = 2;

Interval during(u64 begin_us, u64 end_us, Activity activity, u32 kernel, u16 wave = 0) {
  return {begin_us * 1000, end_us * 1000, kernel, 7, 0, wave, activity};
}

timeline::RankTrace trace_of(int rank, std::vector<Interval> intervals) {
  return {.rank = rank,
          .kernels = {{kCollective, {.is_of_all_ranks = true}},
                      {kProduct, {.is_gemm = true, .is_of_all_ranks = true}}},
          .intervals = std::move(intervals)};
}

Setup traced(int world) {
  Setup ranks = setup(world);
  ranks.settings.trace = true;
  return ranks;
}

/// The kinds of slices that a rank has in a file.
std::multiset<std::string> kinds_in(const std::filesystem::path& file, int rank) {
  std::multiset<std::string> kinds;
  const json trace = json::parse(std::ifstream(file));
  for (const json& event : trace.at("traceEvents")) {
    if (event["ph"] == "X" && event["pid"] == rank + 1) kinds.insert(event["cat"]);
  }
  return kinds;
}

}  // namespace

TEST_CASE("communication is exposed where nothing computes" * doctest::test_suite("host")) {
  using enum Activity;
  const auto summary_of = [](std::vector<Interval> intervals) {
    const TraceSummary summary = timeline::summarize(std::array{trace_of(0, std::move(intervals))});
    return std::pair(summary.exposed_us, summary.communication_us);
  };
  CHECK(summary_of({during(0, 10, kernel, kCollective), during(1, 4, wait, kCollective)}) ==
        std::pair(10.0, 10.0));
  CHECK(summary_of({during(0, 10, kernel, kCollective), during(4, 9, compute, kCollective),
                    during(5, 6, wait, kCollective)}) == std::pair(6.0, 10.0));
  CHECK(summary_of({during(0, 10, kernel, kCollective),
                    during(2, 20, callback_begins, kCollective)}) == std::pair(2.0, 10.0));
  CHECK(summary_of({during(0, 30, kernel, kProduct), during(0, 20, compute, kProduct, 4),
                    during(5, 8, wait, kProduct), during(15, 24, move, kProduct)}) ==
        std::pair(4.0, 12.0));
}

TEST_CASE("the late rank is the one that waits least" * doctest::test_suite("host")) {
  const auto waiting = [](int rank, u64 start, u64 us) {
    return trace_of(rank, {during(start, start + 50, Activity::kernel, kCollective),
                           during(start, start + us, Activity::wait, kCollective)});
  };
  const auto summary =
      timeline::summarize(std::array{waiting(4, 0, 30), waiting(5, 900, 2), waiting(6, 70, 25)});
  CHECK(summary.late_rank == 5);
  CHECK(summary.late_us == 28);
}

TEST_CASE("a trace has every rank's waits, moves and loads, and names the late one" *
          doctest::test_suite("device")) {
  NEEDS_DEVICE();
  const TempDir folder;
  const auto file = folder.path() / "a \"trace\".json";
  harness::run_ranks(traced(3), [&](Rank& rank) {
    Batch batch(rank, {{.count = 3000, .algorithm = Algorithm::two_stage},
                       {.count = 64, .algorithm = Algorithm::push}});
    expect_none(batch.run(1));
    batch.load(2);
    if (rank.index() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(900));
    batch.enqueue();
    expect_none(batch.verify());

    CHECK(mentions(error_of([&] { rank.comm.write_trace(folder.path() / "no" / "such"); }),
                   "Cannot write the trace"));
    const TraceSummary summary = rank.comm.write_trace(file);
    CHECK(summary.late_rank == 2);
    CHECK(summary.text.find("rank 2 was late") != std::string::npos);
    const auto kinds = kinds_in(file, rank.index());
    CHECK(kinds.count("compile") + kinds.count("cache hit") == 3);
    for (const char* kind : {"load", "kernel", "wait", "move"})
      CHECK_MESSAGE(kinds.contains(kind), kind);

    CHECK(rank.comm.write_trace(file).exposed_us == 0);
    CHECK(kinds_in(file, rank.index()).empty());

    // With two calls, the lateness could add up the waits of different ranks.
    Batch single(rank, {{.count = 64, .algorithm = Algorithm::push}});
    single.load(3);
    if (rank.index() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    single.enqueue();
    expect_none(single.verify());
    const TraceSummary of_one = rank.comm.write_trace(file);
    CHECK(of_one.exposed_us >= of_one.late_us);
  });
  harness::run_ranks(setup(1), [&](Rank& rank) {
    CHECK(mentions(error_of([&] { rank.comm.write_trace(file); }), "Options::trace"));
  });
}

TEST_CASE("a trace shows a fused GEMM's and a callback's computation" *
          doctest::test_suite("gemm")) {
  NEEDS_DEVICE();
  const TempDir folder;
  const auto file = folder.path() / "trace.json";
  harness::run_ranks(traced(2), [&](Rank& rank) {
    expect_right(rank, {gemm_call(Op::gemm_reduce_scatter, {6, 72, 24})});
    const Buffer buffer = rank.comm.allocate(64);
    rank.comm.overlap_all_gather_gemm(static_cast<char*>(buffer.data()) + rank.index() * 32,
                                      buffer.data(), {2, 8, 16}, DType::bf16, rank.stream,
                                      [](const Chunk&) {});
    rank.comm.write_trace(file);
    const auto kinds = kinds_in(file, rank.index());
    CHECK(kinds.count("callback") == 2);
    for (const char* kind : {"compute", "wait", "move"}) CHECK_MESSAGE(kinds.contains(kind), kind);
  });
}

}  // namespace jitccl::test
