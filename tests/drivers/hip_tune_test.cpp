// The stand-in runs no kernels, so to `tune` every candidate is equally fast, and wrong.

#include <unistd.h>

#include <future>

#include "tests/drivers/fixture.hpp"
#include "tests/tools/program.hpp"

namespace jitccl::test {

TEST_SUITE_BEGIN("hip with compilers");

TEST_CASE("tune reports every measurement, with ranks as threads or under a launcher") {
  if (!can_compile("gfx942")) return;
  std::array<Sandbox, 2> ranks;
  const std::string path = ranks[0].folder / "t.json";
  Words tune = words(
      "tune --device hip --op all_reduce --world 2 --bytes 64K --buffers plain --algo push "
      "--threads 192,320 --blocks 2,4 --json --output");
  tune.push_back(path);
  for (Sandbox& rank : ranks) {
    rank.environment["JITCCL_HIP_RUNTIME"] = FAKE_HIP;
    rank.environment["JITCCL_CACHE_DIR"] = *environment_variable("JITCCL_CACHE_DIR");
  }
  const auto expect_report = [&](const Outcome& outcome) {
    CHECK(outcome.status == 1);
    const Json report = outcome.json();
    CHECK(report["measurements"].size() == 1 + 2 * 2);
    CHECK(report["results"][0]["tuned"] == false);
    CHECK(report["failures"][0]["error"] == "the results are wrong");
    CHECK(has(read_file(path), R"("family": "gfx942", "placement": "separate", "world": 2)"));
    std::filesystem::remove(path);
  };
  expect_report(ranks[0].run(tune));

  for (int rank = 0; rank < 2; ++rank) {
    ranks.at(rank).environment.insert({{"RANK", std::to_string(rank)},
                                       {"LOCAL_RANK", std::to_string(rank)},
                                       {"WORLD_SIZE", "2"},
                                       {"MASTER_ADDR", "localhost"},
                                       {"MASTER_PORT", std::to_string(::getpid())}});
  }
  auto second = std::async(std::launch::async, [&] { return ranks[1].run(tune); });
  expect_report(ranks[0].run(tune));
  CHECK(second.get().out.empty());

  const std::string broken = ranks[0].write("t.json", "{\n?");
  ranks[0].environment["WORLD_SIZE"] = "1";
  CHECK(has(ranks[0].run(tune).err, broken + ":2: "));
  CHECK(read_file(broken) == "{\n?");
}

TEST_SUITE_END();

}  // namespace jitccl::test
