#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "runtime/device/backend.hpp"
#include "runtime/tuning/file.hpp"
#include "runtime/tuning/merge.hpp"
#include "tests/runtime/device_test.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::test {
namespace {

namespace fs = std::filesystem;
using enum Algorithm;
using tuning::Finding;

const tuning::Machine kMachine{"Some GPU", jit::Family::sm90, Placement::separate, 2};
constexpr std::string_view kRule =
    R"({"buffers": "plain", "above": "4K", "up_to": "64K", "algorithm": "write", "threads": 96, "blocks": 3})";

/// The rules start on line 5.
std::string file_with(std::string_view rules, const tuning::Machine& machine = kMachine) {
  return fmt::format(R"({{"version": 1, "profiles": [
  {{"device": "{}", "family": "{}", "placement": "{}", "world": {},
    "operations": {{
      "all_reduce": [
{}
]}}}}]}}
)",
                     machine.device, name(machine.family), tuning::name_of(machine.placement),
                     machine.world, rules);
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  REQUIRE(text.find(from) != std::string::npos);
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

Topology topology_of(std::string_view text) {
  const tuning::Tuning tuning = tuning::parse_tuning(text, "t.json");
  REQUIRE(tuning.find(kMachine) != nullptr);
  return {.world = 2, .tuned_rules = tuning.find(kMachine)->rules};
}

Plan plan_of(std::string_view text, std::size_t bytes, BufferKind buffer_kind = BufferKind::plain) {
  Plan chosen = plan(operation(Op::all_reduce), topology_of(text), {bytes, buffer_kind});
  chosen.rule = nullptr;
  return chosen;
}

std::string merged(std::string_view text, const std::vector<Finding>& findings,
                   const tuning::Machine& machine = kMachine) {
  return tuning::merge(text, "t.json", machine, operation(Op::all_reduce), findings);
}

std::string contents(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

/// The machine that `setup(world)` runs on.
tuning::Machine local_machine(int world) {
  tuning::Machine machine;
  harness::run_ranks(setup(world), [&](Rank& rank) {
    if (rank.index() != 0) return;
    machine = tuning::Machine::of(rank.engine.device->info().name, rank.engine.topology);
  });
  return machine;
}

/// Runs two ranks, each with its own file. An empty text stands for no file.
void with_files(const std::array<std::string, 2>& texts,
                const std::function<void(const std::function<std::shared_ptr<Engine>()>&)>& body) {
  const TempDir folder;
  const std::string group = Communicator::unique_group();
  harness::run_threads(2, [&](int rank) {
    Settings settings = setup(2).settings;
    const fs::path path = folder / fmt::format("rank{}.json", rank);
    if (!texts.at(rank).empty()) std::ofstream(path) << texts.at(rank);
    settings.tuning = {path};
    const auto open = [&] {
      const BackendChoice choice = choose_backend(settings.device, settings);
      return choice.backend->open({choice.family, rank % choice.backend->device_count()});
    };
    body([&] {
      return std::make_shared<Engine>(bootstrap::Membership{group, rank, 2, rank}, settings, open);
    });
  });
}

}  // namespace

TEST_SUITE_BEGIN("host");

TEST_CASE("a tuned rule takes its own calls, and leaves the rest to the built-in rules") {
  const std::string text = file_with(kRule);
  const Plan inside = plan_of(text, 64 * kKiB);
  CHECK(inside.method->algorithm == Algorithm::write);
  CHECK(inside.threads == 96);
  CHECK(inside.blocks == 3);
  CHECK(inside.line == 5);
  CHECK(plan_of(text, 4 * kKiB + 1).line == 5);
  CHECK(plan_of(text, 4 * kKiB).line == 0);
  CHECK(plan_of(text, 64 * kKiB + 1).line == 0);
  CHECK(plan_of(text, 8 * kKiB, BufferKind::registered).line == 0);
  CHECK(plan(operation(Op::all_gather), topology_of(text), {8 * kKiB}).line == 0);
  const auto reachable = reachable_algorithms(operation(Op::all_reduce), topology_of(text));
  CHECK(std::ranges::count(reachable, Algorithm::write) == 1);
}

TEST_CASE("a tuning file reads alike however an editor saved it") {
  const std::string text = file_with(kRule);
  std::string upper = text;
  std::ranges::transform(upper, upper.begin(), [](unsigned char c) { return std::toupper(c); });
  for (const std::string& variant :
       {"\xEF\xBB\xBF" + text, replaced(text, "\n", "\r\n"), replaced(text, "\n", "\r"), upper,
        replaced(text, "96", "\"96\""), replaced(text, "96", "96.0"),
        replaced(text, "\"64K\"", "65536"), replaced(text, "all_reduce", "All-Reduce"),
        replaced(text, "3}", "3,}, // a \"remark\""), "/* mine */" + text}) {
    CAPTURE(variant);
    const Plan chosen = plan_of(variant, 64 * kKiB);
    CHECK(chosen.threads == 96);
    CHECK(chosen.line == 5);
  }
}

TEST_CASE("a tuning file in UTF-16 is refused, and opens whole once iconv has converted it") {
  const TempDir folder;
  const std::string text = file_with(std::string(kRule) + " // caf\xE9");
  std::string utf16 = "\xFF\xFE";
  for (const char c : text) utf16 += {c, '\0'};
  const fs::path old = folder / "old.json";
  std::ofstream(old) << utf16;
  CHECK(mentions(error_of([&] { tuning::load({old}); }), "save the file as UTF-8"));

  const fs::path converted = folder / "new.json";
  const std::string command =
      fmt::format("iconv -f UTF-16 -t UTF-8 '{}' > '{}'", old.string(), converted.string());
  // NOLINTNEXTLINE(bugprone-command-processor): this is the command that the changelog gives.
  REQUIRE(std::system(command.c_str()) == 0);
  CHECK(plan_of(contents(converted), 64 * kKiB).threads == 96);
  CHECK(merged(contents(converted), {}).find("// caf\xC3\xA9") != std::string::npos);
}

TEST_CASE("a broken tuning file is named with its line") {
  const std::string text = file_with(kRule);
  const std::vector<std::array<std::string, 3>> cases{
      {"96", "100", "t.json:5: threads must be a multiple of 32"},
      {"96", "1024", "t.json:5: "},
      {"96", "0", "t.json:5: "},
      {"96", "96.5", "t.json:5: "},
      {"3}", "0}", "t.json:5: "},
      {"3}", "513}", "t.json:5: "},
      {"sm90", "gfx942", "t.json:5: threads must be a multiple of 64"},
      {"write", "ring", "t.json:5: "},
      {"write", "auto", "t.json:5: "},
      {"\"4K\"", "\"1M\"", "t.json:5: 'above' must be less than 'up_to'"},
      {"\"blocks\"", "\"Threads\"", "t.json:5: 'Threads' is given twice"},
      {", \"blocks\": 3", "", "t.json:5: 'blocks' is missing"},
      {"96,", "96, /* caf\xE9 */", "t.json:5: not UTF-8 text"},
      {"96,", "96", "t.json:5: not valid JSON"},
      {"\"world\": 2", "\"world\": 9", "t.json:2: "},
      {"\"version\": 1", "\"version\": 2", "t.json:1: this jitccl reads version 1"},
      {"]}}]}\n", "", "not valid JSON"},
      {"\"plain\"", std::string(100, '['), "t.json:5: values are nested"}};
  for (const auto& [from, to, expected] : cases) {
    const std::string broken = replaced(text, from, to);
    const Error error = error_of([&] { tuning::parse_tuning(broken, "t.json"); });
    CHECK_MESSAGE(mentions(error, expected), std::string(error.what()));
  }
}

TEST_CASE("what a later version may add to a tuning file is passed over, and kept") {
  const std::string rule = replaced(std::string(kRule), "3}", "3, \"tile\": [128, 64]}");
  const std::string text =
      replaced(file_with(rule), "\"all_reduce\"", R"("later_op": {"m": 1}, "all_reduce")");
  CHECK(tuning::parse_tuning(text, "t.json").warnings.size() == 2);
  CHECK(plan_of(text, 8 * kKiB).line == 0);
  const std::string after = merged(text, {{.choice = Choice{push, 160, 8}}});
  CHECK(after.find(rule) != std::string::npos);
  CHECK(after.find(R"("later_op": {"m": 1})") != std::string::npos);
}

TEST_CASE("merging replaces only what was measured") {
  const std::string before =
      file_with("// why\n" + replaced(std::string(kRule), "3}", R"(3, "note": "mine"} # last)"));
  std::string text =
      merged(before, {{BufferKind::plain, 8 * kKiB + 1, 16 * kKiB, Choice{push, 160, 8}},
                      {BufferKind::plain, 16 * kKiB + 1, 32 * kKiB}});
  tuning::Machine other = kMachine;
  other.device = "A \"quoted\" GPU";
  text = merged(text, {{.choice = Choice{push, 288, 8}}}, other);
  CHECK(tuning::parse_tuning(text, "t.json").find(other) != nullptr);
  CHECK(plan_of(text, 8 * kKiB).threads == 96);
  CHECK(plan_of(text, 16 * kKiB).threads == 160);
  CHECK(plan_of(text, 32 * kKiB).line == 0);
  CHECK(plan_of(text, 64 * kKiB).threads == 96);
  for (const char* kept : {"// why", "# last", "\"mine\""}) {
    CHECK_MESSAGE(text.find(kept) != std::string::npos, text);
  }
}

TEST_CASE("neighbouring findings become one rule, and merging them again changes nothing") {
  const Choice choice{push, 160, 8};
  const std::vector<Finding> findings{{BufferKind::plain, 0, 100, choice},
                                      {BufferKind::plain, 101, kAnySize, choice}};
  const std::string text = merged("", findings);
  CHECK(topology_of(text).tuned_rules.begin()->second.size() == 1);
  CHECK(merged(text, findings) == text);
}

TEST_CASE("an update of the tuning file is whole or nothing") {
  const TempDir folder;
  const fs::path link = folder / "link.json";
  fs::create_symlink("new/real.json", link);
  harness::run_threads(4, [&](int index) {
    tuning::Machine machine = kMachine;
    machine.world = index + 1;
    tuning::update(link, [&](std::string_view old) { return merged(old, {}, machine); });
  });
  CHECK(fs::is_symlink(link));
  CHECK(tuning::load({link}).profiles.size() == 4);

  const std::string before = contents(link);
  const auto too_long = [](std::string_view) { return std::string(2 * kMiB, ' '); };
  CHECK(mentions(error_of([&] { tuning::update(link, too_long); }), "at most 1 MiB"));
  CHECK(contents(link) == before);
  CHECK(std::distance(fs::directory_iterator(folder / "new"), {}) == 1);
}

TEST_CASE("only the default tuning file may be missing") {
  const TempDir folder;
  const std::string path = folder / "t.json";
  CHECK(tuning::load({path}).profiles.empty());
  const Settings named = settings_for({.tuning_file = path});
  CHECK(mentions(error_of([&] { tuning::load(named.tuning); }), path));
  CHECK(!settings_for({.tuning_file = "OFF"}).tuning.path);
  std::ofstream(path) << std::string(2 * kMiB, ' ');
  CHECK(mentions(error_of([&] { tuning::load({path}); }), "at most 1 MiB"));
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("device");

TEST_CASE("ranks with different tuning files follow the lowest one that has a profile") {
  NEEDS_DEVICE();
  const tuning::Machine machine = local_machine(2);
  const auto text = [&](const char* threads) {
    return file_with(replaced(std::string(kRule), "96", threads), machine);
  };
  using Case = std::pair<std::array<std::string, 2>, int>;
  for (const Case& one : {Case{{text("192"), text("64")}, 192}, Case{{"", text("64")}, 64}}) {
    with_files(one.first, [&](const auto& make_engine) {
      Rank rank(make_engine());
      CHECK(plan(operation(Op::all_reduce), rank.engine.topology, {8 * kKiB}).threads ==
            one.second);
      expect_right(rank, {{.count = 4 * kKiB}});
    });
  }
}

TEST_CASE("one rank's broken tuning file fails every rank") {
  NEEDS_DEVICE();
  with_files({file_with(kRule), file_with("?")}, [](const auto& make_engine) {
    const Error error = error_of(make_engine);
    CHECK_MESSAGE(mentions(error, "rank1.json:5: "), std::string(error.what()));
  });
}

TEST_CASE("the extreme launch shapes that a tuning file may name give right sums") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    const int wave = wave_size(rank.engine.topology.family);
    for (const auto& [threads, blocks] :
         {std::pair(wave, 1), {wave, kMaxBlocks}, {3 * wave, 3}, {kMaxThreads, kMaxBlocks}}) {
      for (const Algorithm algorithm : algorithms()) {
        rank.engine.topology.tuned_rules[&operation(Op::all_reduce)] = {
            TunedRule(Choice{algorithm, threads, blocks})};
        expect_right(rank, {{.count = 9001},
                            {.count = 9001, .buffers = Buffers::registered, .in_place = true}});
      }
    }
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
