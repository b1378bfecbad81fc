// The program as a user meets it, in all that needs no compiler.

#include <doctest/doctest.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <set>

#include "cache/unique_fd.hpp"
#include "tests/tools/program.hpp"

namespace jitccl::test {
namespace {

using Names = std::set<std::string>;

std::string list_line(const std::string& arch, int world) {
  const Json line{{"version", 1},   {"arch", arch},    {"op", "all_reduce"}, {"algo", "push"},
                  {"dtype", "f16"}, {"reduce", "sum"}, {"world", world}};
  return line.dump() + '\n';
}

/// A host with no driver and no compiler.
struct BareHost : Sandbox {
  BareHost() {
    for (const char* name :
         {"JITCCL_NVRTC", "JITCCL_HIPRTC", "JITCCL_CLANG", "JITCCL_CUDA_DRIVER"}) {
      environment[name] = folder / "absent";
    }
  }

  /// The kernels that `warm` would compile: here, each is listed as a failure.
  [[nodiscard]] Names selected(Words selectors) const {
    selectors.insert(selectors.begin(), {"warm", "--json"});
    const Outcome outcome = run(selectors);
    REQUIRE(outcome.status == 1);
    const Json report = outcome.json();
    Names names;
    for (const Json& failure : report["failures"]) {
      names.insert(failure["arch"].get<std::string>() + ' ' + failure["kernel"].get<std::string>());
    }
    CHECK(report["failed"] == names.size());
    return names;
  }

  [[nodiscard]] std::string kernel_of(const std::string& arch, const std::string& call) const {
    return arch + ' ' +
           json(words("explain --arch " + arch + ' ' + call))["kernel"].get<std::string>();
  }
};

TEST_CASE_FIXTURE(BareHost, "the version and the help go to standard output") {
  CHECK(run({"--version"}).out ==
        "jitccl " + json({"--version"})["version"].get<std::string>() + '\n');
  const Outcome help = run({"warm", "--help"});
  CHECK(help.status == 0);
  CHECK(has(help.out, "bf16"));
  CHECK(has(run({"-h"}).out, "explain"));
  CHECK(has(run({"cache", "prune", "-h"}).out, "Usage: jitccl cache prune"));
}

TEST_CASE_FIXTURE(BareHost, "wrong usage exits with 2 and gives the valid values") {
  const std::map<std::string, std::string> cases{
      {"", "doctor, warm"},
      {"wram", "doctor, warm"},
      {"cache", "path, list, verify, prune, clear"},
      {"cache purge", "path, list, verify, prune, clear"},
      {"cache list clear", "'clear'"},
      {"warm --dtpye f16", "--dtype"},
      {"warm --dty f16", "--dtype"},
      {"doctor --json=no", "takes no value"},
      {"show --arch sm90 sm80", "--arch"},
      {"warm sm90", "--arch"},
      {"warm --arch gfx90a", "gfx942"},
      {"warm --op gather_all", "all_reduce"},
      {"warm --op gemm --arch sm90 --tile 96x96", "128x256x64"},
      {"warm --op gemm --layout nn", "nk, kn"},
      {"warm --op all_reduce --tile 64x64", "only for GEMMs"},
      {"show --op gemm --arch sm90 --tile 128x256 --stages 9", "2 to 4 stages"},
      {"explain --op gemm --shape 128x8192", "MxNxK"},
      {"explain --op gemm_reduce_scatter --shape 64x64x100", "multiple of 8"},
      {"check --op gemm_all_reduce --algo push --shape 4x60x64", "multiple of 8"},
      {"check --op gemm --dtype bf16 --output-dtype f16", "only fp8 inputs"},
      {"tune --op gemm", "--shape"},
      {"tune --op gemm --shape 128x7168", "MxNxK"},
      {"tune --op moe_combine --shape 4x8x8", "tokens x hidden"},
      {"explain --op moe_dispatch --shape 128x7168 --bytes 1M", "choose one"},
      {"check --op moe_dispatch --top-k 33", "1 to 32"},
      {"check --op all_reduce --experts 8", "mixture of experts"},
      {"warm --dtype f16,f128", "bf16"},
      {"warm --op all_reduce --dtype f16,fp8", "bf16"},
      {"warm --dtype ,", "bf16"},
      {"warm --dtype", "--dtype"},
      {"warm --reduce median", "avg"},
      {"warm --world 9", "1 to 8"},
      {"warm --world -1", "1 to 8"},
      {"warm --op all_reduce --stages 3", "1 to 2"},
      {"warm --algo ring", "two_stage"},
      {"warm --op all_reduce --algo push --stages 2", "no kernel matches"},
      {"warm --jobs 0", "1 to"},
      {"warm --from absent.jsonl", "absent.jsonl"},
      {"show --emit binary", "expanded"},
      {"show --arch gfx942 --emit ptx", "PTX"},
      {"show --world 2 --world 4", "--world"},
      {"show --algo push --stages 2", "--stages 1"},
      {"explain --bytes lots", "8K"},
      {"explain --buffers pinned", "plain, registered"},
      {"explain --placement near", "separate, shared"}};
  for (const auto& each : cases) {
    const Outcome outcome = run(words(each.first));
    INFO(each.first, ": ", outcome.err);
    CHECK(outcome.status == 2);
    CHECK(outcome.out.empty());
    CHECK(has(outcome.err, each.second));
  }
  CHECK(run({"warm", "--arch", ""}).status == 2);
  environment["JITCCL_CACHE_MAX_SIZE"] = "plenty";
  CHECK(run({"cache", "path"}).status == 2);
}

TEST_CASE_FIXTURE(BareHost, "doctor succeeds on a bare host, and says how to get what is missing") {
  const Json report = json({"doctor"});
  CHECK(report["usable_devices"] == 0);
  CHECK(has(report["compilers"]["sm90"]["problem"], "JITCCL_NVRTC"));
  CHECK(report["cache"]["problem"].is_null());
  environment["JITCCL_CACHE_READONLY_DIRS"] = folder / "misspelt";
  const Outcome outcome = run({"doctor"});
  CHECK(outcome.status == 0);
  for (const char* variable :
       {"JITCCL_CUDA_DRIVER", "JITCCL_NVRTC", "JITCCL_HIPRTC", "JITCCL_CACHE_READONLY_DIRS"}) {
    CHECK(has(outcome.out, variable));
  }
}

TEST_CASE_FIXTURE(BareHost, "every command refuses a setting that the library refuses") {
  const std::map<std::string, std::string> settings{
      {"JITCCL_WORKSPACE_SIZE", "64"}, {"JITCCL_TIMEOUT", "9000h"}, {"JITCCL_TRANSPORT", "pigeon"}};
  for (const auto& [variable, value] : settings) {
    environment[variable] = value;
    for (const std::string line : {"check --device sim:sm90", "bench --device sim:sm90", "tune",
                                   "warm", "show", "explain", "cache path", "doctor"}) {
      const Outcome outcome = run(words(line));
      INFO(line, ": ", outcome.err);
      CHECK(outcome.status == 2);
      CHECK(has(line == "doctor" ? outcome.out : outcome.err, variable));
    }
    environment.erase(variable);
  }
}

TEST_CASE_FIXTURE(BareHost, "doctor names every variable that is unknown or refused") {
  environment.insert({{"JITCCL_TIMEOUT_MS", "5"},
                      {"JITCCL_CACHE", "/x"},
                      {"JITCCL_JOB", "a"},
                      {"JITCCL_NODE", "b"}});
  CHECK(json({"doctor"})["variables"]["unknown"] == Json{"JITCCL_CACHE", "JITCCL_TIMEOUT_MS"});
  CHECK(has(run({"doctor"}).out, "JITCCL_TIMEOUT_MS is set"));
  environment.insert(
      {{"JITCCL_WORKSPACE_SIZE", "8G"}, {"JITCCL_LOG", "loud"}, {"JITCCL_DEVICE", "gpu"}});
  CHECK(run({"doctor", "--json"}).json()["variables"]["refused"].size() == 3);
}

TEST_CASE_FIXTURE(BareHost, "explain reads the usual spellings") {
  const Json plain =
      json(words("explain --arch sm90 --op all_reduce --dtype bf16 --world 8 --bytes 1048576"));
  CHECK(plain["family"] == "sm90");
  CHECK(plain["target"] == "sm_90a");
  CHECK(plain["stages"].is_number_integer());
  CHECK_FALSE(plain["reason"].get<std::string>().empty());
  CHECK(json({"explain"}) == plain);
  CHECK(json(words("explain --arch=9.0 --op All-Reduce --dtype bfloat16 --bytes 1MiB")) == plain);
  CHECK(json({"explain", "--arch", "sm_90", "--dtype", " BF16 ", "--bytes", "1024 kb"}) == plain);
  CHECK(json(words("explain --arch gfx942:sramecc+:xnack-"))["target"] == "gfx942");
  CHECK(has(run({"explain"}).out, plain["reason"]));
}

TEST_CASE_FIXTURE(BareHost, "show prints the kernel that explain names") {
  for (const std::string call : {"", "--bytes 8K --world 2", "--bytes 64M --buffers registered"}) {
    CHECK(has(run(words("show " + call)).out, json(words("explain " + call))["kernel"]));
  }
  CHECK(json(words("show --stages 1"))["stages"] == 1);
  CHECK(json(words("show --stages 2 --bytes 1K"))["algorithm"] == "two_stage");
  CHECK(has(json(words("show --arch gfx1250 --algo write"))["text"], "arch/gfx1250.cuh"));
}

TEST_CASE_FIXTURE(BareHost, "explain shows what the links change") {
  const std::string call = "explain --arch sm90 --world 8 --bytes 64M";
  CHECK(json(words(call))["link"] == "nvswitch");
  CHECK(json(words(call + " --link NVLink"))["algorithm"] == "two_stage");
  const Json pcie = json(words(call + " --link pcie"));
  CHECK(pcie["algorithm"] == "write");
  CHECK(has(pcie["reason"], "PCIe"));
  CHECK(has(run(words(call + " --link usb")).err, "Valid values: nvswitch, nvlink, xgmi"));
}

TEST_CASE_FIXTURE(BareHost, "warm covers whatever the dispatcher picks") {
  const Names warmed = selected(words("--op all_reduce --dtype f16 --reduce sum --world 4"));
  for (const char* arch : {"sm80", "sm90", "gfx942", "gfx950", "gfx1250"}) {
    for (const std::string size : {"1K", "512K", "1G"}) {
      for (const char* how : {"", " --placement shared", " --buffers registered", " --link pcie"}) {
        CHECK(warmed.contains(kernel_of(arch, "--dtype f16 --world 4 --bytes " + size + how)));
      }
    }
  }
  CHECK(selected(words("--arch sm90 --op all_reduce --algo push")).size() == 4 * 4 * 8);
}

TEST_CASE_FIXTURE(BareHost, "warm covers a GEMM's kernels at any shape, and its collective's") {
  const std::string call =
      "--op gemm_all_reduce --dtype f16 --world 4 --layout kn --activation silu";
  const Names warmed = selected(words("--arch sm90,sm86 " + call));
  for (const char* arch : {"sm90", "sm86"}) {
    for (const char* shape : {"1x64x64", "300x8192x64", "8192x8192x8192"}) {
      CHECK(warmed.contains(kernel_of(arch, call + " --shape " + shape)));
    }
    CHECK(warmed.contains(kernel_of(arch, "--dtype f16 --world 4 --bytes 1K --activation silu")));
  }
  const Json chosen = json(words("explain --arch sm90 --stages 3 " + call));
  CHECK(chosen["stages"] == 3);
  const Words command = words(chosen["warm"]);
  CHECK(selected({command.begin() + 2, command.end()}) ==
        Names{"sm90 " + chosen["kernel"].get<std::string>()});
}

TEST_CASE_FIXTURE(BareHost, "a stage count always selects a kernel, and a named algorithm itself") {
  const std::string one = "--arch sm90 --op all_reduce --dtype bf16 --reduce sum --world 1 ";
  CHECK_FALSE(selected(words(one + "--stages 1")).empty());
  CHECK_FALSE(selected(words(one + "--stages 2")).empty());
  CHECK(selected(words(one + "--algo write")) ==
        Names{kernel_of("sm90", "--world 1 --algo write")});
}

TEST_CASE_FIXTURE(BareHost, "lists come by commas or repetition, and duplicates are dropped") {
  const Names plain = selected(words("--arch sm90 --dtype f16,bf16 --world 2,4"));
  CHECK(selected(words("--arch sm90,9.0 --dtype half --dtype BF16,f16 --world 2, 4")) == plain);
  CHECK(selected({"--arch", "sm90", "--dtype", " f16 , bf16,", "--world=4,2,2"}) == plain);
}

TEST_CASE_FIXTURE(BareHost, "selectors narrow recorded lists, and a broken list is named") {
  const std::string first = write("a, b.jsonl", list_line("sm90", 2) + list_line("gfx942", 2));
  const std::string second = write("c", list_line("sm90", 2) + list_line("sm90", 3));
  CHECK(selected({"--from", first, "--from", second}).size() == 3);
  CHECK(selected({"--from", first, "--arch", "gfx942"}).size() == 1);
  CHECK(run({"warm", "--from", first, "--world", "8"}).status == 2);

  const Outcome broken = run({"warm", "--from", write("bad", list_line("sm90", 2) + "{oops\n")});
  CHECK(broken.status == 2);
  CHECK(has(broken.err, "bad:2:"));
}

TEST_CASE_FIXTURE(BareHost, "progress is lines in a log, and one rewritten line on a terminal") {
  const Words warm = words("warm --arch sm90 --op all_reduce --algo push --world 2");
  const std::string log = run(warm).err;
  CHECK(has(log, "[16/16] 0 compiled, 0 cached, 16 failed\n"));
  CHECK_FALSE(has(log, "\r"));
  CHECK(log.find("No compiler") == log.rfind("No compiler"));

  const UniqueFd screen(::posix_openpt(O_RDWR | O_NOCTTY));
  REQUIRE(::unlockpt(screen.get()) == 0);
  UniqueFd terminal(::open(::ptsname(screen.get()), O_WRONLY | O_NOCTTY));
  CHECK(run(warm, -1, terminal.get()).status == 1);
  terminal.reset();
  std::string shown;
  for (char c = 0; ::read(screen.get(), &c, 1) == 1;) shown += c;
  CHECK(has(shown, "\r[15/16] 0 compiled, 0 cached, 15 failed\r "));
}

TEST_CASE_FIXTURE(BareHost, "the cache's place follows the environment") {
  CHECK(run({"cache", "path"}).out == (folder / "cache").string() + '\n');
  CHECK(json({"cache", "list"}) == Json::array());
  environment.erase("JITCCL_CACHE_DIR");
  CHECK(json({"cache", "path"})["path"] == (folder / "home/.cache/jitccl").string());
  environment.erase("HOME");
  const Outcome outcome = run({"cache", "path"});
  CHECK(outcome.status == 1);
  CHECK(has(outcome.err, "JITCCL_CACHE_DIR"));
  CHECK(json({"doctor"})["cache"]["problem"].is_string());
}

TEST_CASE_FIXTURE(BareHost, "a path that is not UTF-8 still gives JSON") {
  environment["JITCCL_CACHE_DIR"] = folder / "caf\xE9";
  CHECK(json({"cache", "path"})["path"] == (folder / "caf\xEF\xBF\xBD").string());
  CHECK(json({"doctor"})["cache"]["problem"].is_null());
}

TEST_CASE_FIXTURE(BareHost, "output that is lost is a failure") {
  const UniqueFd full(::open("/dev/full", O_WRONLY));
  std::array<int, 2> ends{};
  REQUIRE(::pipe(ends.data()) == 0);
  ::close(ends[0]);
  const UniqueFd unread(ends[1]);
  for (const int out : {full.get(), unread.get()}) {
    for (const char* line : {"show", "cache list --json", "--help"}) {
      const Outcome outcome = run(words(line), out);
      CHECK(outcome.status == 1);
      CHECK(has(outcome.err, "standard output"));
    }
  }
}

}  // namespace
}  // namespace jitccl::test
