#include <doctest/doctest.h>

#include "tests/tools/program.hpp"

namespace jitccl::test {
namespace {

constexpr const char* kFile = R"({"version": 1, "profiles": [
  {"device": "Some GPU", "family": "sm90", "placement": "separate", "world": 4, "operations": {
    "all_reduce": [{"up_to": "64K", "algorithm": "write", "threads": 96, "blocks": 3}]}}]})";

Words explain(const std::string& bytes) {
  return {"explain", "--arch", "sm90",     "--op",    "all_reduce", "--world",
          "4",       "--gpu",  "some gpu", "--bytes", bytes};
}

}  // namespace

TEST_CASE("explain and doctor say where a choice comes from") {
  Sandbox sandbox;
  std::filesystem::create_directories(sandbox.folder / "config/jitccl");
  const std::string path = sandbox.write("config/jitccl/tuning.json", kFile);
  sandbox.environment["XDG_CONFIG_HOME"] = sandbox.folder / "config";
  const Json tuned = sandbox.json(explain("8K"));
  CHECK(tuned["algorithm"] == "write");
  CHECK(tuned["source"] == "tuning file");
  CHECK(has(tuned["reason"], path + ", line 3"));
  CHECK(sandbox.json(explain("1M"))["source"] == "built-in");
  CHECK(has(sandbox.run({"doctor"}).out, "Some GPU (sm90), separate, 4 ranks"));

  sandbox.environment["JITCCL_TUNING_FILE"] = "off";
  CHECK(sandbox.json(explain("8K"))["source"] == "built-in");
  sandbox.environment["JITCCL_TUNING_FILE"] = sandbox.write("broken.json", "{\n?");
  CHECK(has(sandbox.run(explain("8K")).err, "broken.json:2: "));
  CHECK(has(sandbox.run({"doctor"}).out, "broken.json:2: "));
}

TEST_CASE("warm covers what a tuning file can pick") {
  Sandbox sandbox;
  sandbox.environment["JITCCL_NVRTC"] = sandbox.folder / "none";  // So each kernel fails, by name.
  std::string file = kFile;
  file.replace(file.find("write"), 5, "read_push");
  const Words warm = words("warm --arch sm90 --op all_reduce --dtype bf16 --world 2 --json");
  file.replace(file.find(R"("world": 4)"), 10, R"("world": 2)");
  CHECK(!has(sandbox.run(warm).out, "all_reduce_read_push"));
  sandbox.environment["JITCCL_TUNING_FILE"] = sandbox.write("t.json", file);
  CHECK(has(sandbox.run(warm).out, "all_reduce_read_push"));
}

TEST_CASE("explain takes a rank's tokens x hidden") {
  const Json call = Sandbox().json(words("explain --arch sm90 --op moe_dispatch --shape 128x7168"));
  CHECK(call["bytes"] == 128 * 7168 * 2);
}

TEST_CASE("tune refuses what it cannot time") {
  const Sandbox sandbox;
  for (const char* line : {"tune --op barrier", "tune --bytes 1", "tune --buffers some",
                           "tune --output off", "tune --blocks 0"}) {
    CHECK_MESSAGE(sandbox.run(words(line)).status == 2, std::string(line));
  }
  CHECK(has(sandbox.run(words("tune --device sim:sm90")).err, "the simulator has no timing"));
}

}  // namespace jitccl::test
