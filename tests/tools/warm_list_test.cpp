#include "runtime/tuning/warm_list.hpp"

#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <jitccl/error.hpp>
#include <jitccl/log.hpp>

#include "tests/support/temp_dir.hpp"

namespace jitccl {
namespace {

using Items = std::vector<WarmItem>;

const std::string kLine =
    R"({"version":2,"arch":"sm90","op":"all_reduce","algo":"push","dtype":"f16","reduce":"max","world":4})";

WarmItem item(int world = 4, std::string_view arch = "sm90") {
  return {jit::parse_target(arch),
          {Op::all_reduce, Algorithm::push, DType::f16, ReduceOp::max, world}};
}

std::string line_with(std::string_view from, std::string_view to) {
  return std::string(kLine).replace(kLine.find(from), from.size(), to);
}

TEST_CASE("a recorded list reads back, with each kernel once") {
  const test::TempDir folder;
  const auto file = folder / "new/list.jsonl";
  const Specialization product{Op::gemm_all_reduce,
                               Algorithm::fused,
                               DType::f8_e4m3,
                               ReduceOp::sum,
                               3,
                               {WeightLayout::nk, DType::f16, {128, 128, 128, 5, 2}}};
  const Items items{item(),
                    item(8, "sm80@sm90"),
                    item(3, "gfx942:sramecc+:xnack-"),
                    {jit::parse_target("sm90"), product}};
  for (int run = 0; run < 2; ++run) {
    for (const WarmItem& each : items) append_to_warm_list(file, each);
  }
  CHECK(read_warm_list(file) == items);
  std::string first;
  std::getline(std::ifstream(file), first);
  CHECK(first == kLine);
}

TEST_CASE("processes that record at once leave whole lines and no duplicates") {
  const test::TempDir folder;
  std::vector<pid_t> children;
  while (children.size() < 8) {
    children.push_back(::fork());
    REQUIRE(children.back() >= 0);
    if (children.back() != 0) continue;
    for (int world = 1; world <= 8; ++world) append_to_warm_list(folder / "list", item(world));
    ::_exit(0);
  }
  for (const pid_t child : children) ::waitpid(child, nullptr, 0);
  CHECK(read_warm_list(folder / "list").size() == 8);
}

TEST_CASE("recording goes on from an edited file of version 1") {
  const test::TempDir folder;
  std::ofstream(folder / "list") << "\xEF\xBB\xBF" << line_with(R"("version":2)", R"("version":1)")
                                 << "\r\n# With no final newline: " << format_warm_item(item(2));
  append_to_warm_list(folder / "list", item());
  append_to_warm_list(folder / "list", item(2));
  CHECK(read_warm_list(folder / "list") == Items{item(), item(2)});
}

TEST_CASE("a list that cannot be written is a warning") {
  const test::TempDir folder;
  std::string warning;
  set_log_handler([&](LogLevel, std::string_view message) { warning = message; });
  append_to_warm_list(folder.path(), item());
  set_log_handler(nullptr);
  CHECK(warning.find(folder.path().string()) != std::string::npos);
}

TEST_CASE("lists are read as editors save them and as people type them") {
  const std::string mark = "\xEF\xBB\xBF";
  const std::vector<std::string> lists{
      kLine + "\r\n\r\n" + kLine + "\r\n",
      "# ours\n  " + kLine + "  # why\n\t\n" + kLine,
      mark + kLine + mark + "# second file\n" + kLine,
      kLine + kLine,
      kLine + '\r' + line_with("}", R"(, /* last */ "other": {"a": 1, "A": [2]},})"),
      kLine + "\n// rewritten by a data frame\n" + line_with(":4", ":4.0"),
      kLine + '\n' + line_with(",", ",\n  "),
      kLine + R"( {"World":"4", "ARCH":"SM_90a", "op":"All-Reduce", "algo":"Push", "dtype":"half",
                   "reduce":"MAX", "version":1, "note":"#1 by use"})"};
  for (const std::string& list : lists) {
    INFO(list);
    CHECK(parse_warm_list(list, "list") == Items{item(), item()});
  }
}

TEST_CASE("a broken line is named, with its cause") {
  const std::vector<std::pair<std::string, const char*>> cases{
      {line_with("}", ""), "not valid JSON"},
      {"# caf\xE9", "save the file as UTF-8"},
      {"sm90 all_reduce", "expected a line"},
      {line_with("f16", "fp8"), "bf16"},
      {line_with("sm90", "gfx90a"), "gfx942"},
      {line_with(":4", ":9"), "8"},
      {line_with(":4", ":4.5"), "4.5"},
      {line_with(":4", ":[4]"), "one word or number"},
      {line_with(":4", ":4,\"world\":2"), "twice"},
      {line_with(":4", ":4,\"World\":2"), "twice"},
      {line_with("dtype", "dtpye"), "\"dtype\" is missing"},
      {R"({"version":3,"kernel":[]})", "newer jitccl"}};
  for (const auto& broken : cases) {
    const std::string list =
        std::string("# head\r\n\r\n").append(broken.first).append("\n") + kLine;
    INFO(list);
    CHECK_THROWS_WITH_AS(parse_warm_list(list, "list"), doctest::Contains("list:3: "), Error);
    CHECK_THROWS_WITH(parse_warm_list(list, "list"), doctest::Contains(broken.second));
  }
}

TEST_CASE("a file that is no list is refused at once") {
  const test::TempDir folder;
  CHECK_THROWS_WITH(read_warm_list("/dev/zero"), doctest::Contains("at most 16 MiB"));
  CHECK_THROWS_WITH(read_warm_list(folder / "absent"), doctest::Contains("No such file"));
  CHECK_THROWS_WITH(read_warm_list(folder.path()), doctest::Contains("Is a directory"));
  CHECK_THROWS_WITH(parse_warm_list(std::string("\xFF\xFE{\0", 4), "list"),
                    doctest::Contains("UTF-16"));
}

}  // namespace
}  // namespace jitccl
