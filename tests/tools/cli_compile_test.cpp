// The program with real compilers.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <set>

#include "jit/shared_library.hpp"
#include "runtime/base/environment.hpp"
#include "runtime/tuning/warm_list.hpp"
#include "tests/support/skip.hpp"
#include "tests/tools/program.hpp"

namespace jitccl::test {
namespace {

using Counts = std::array<int, 3>;  ///< Compiled, cached, failed.

const std::string kOneKernel = "--op all_reduce --algo two_stage --dtype bf16 --reduce sum ";

struct Workshop : Sandbox {
  /// What doctor says of the compilers; asked once, as that loads them all.
  [[nodiscard]] const Json& compilers() const {
    static const Json found = json({"doctor"})["compilers"];
    return found;
  }

  [[nodiscard]] bool lacks(const Words& families) const {
    return std::ranges::any_of(families, [&](const std::string& family) {
      const Json& problem = compilers()[family]["problem"];
      if (!problem.is_null()) skip(problem.get<std::string>());
      return !problem.is_null();
    });
  }

  Counts warm(const std::string& options) {
    last = run(words("warm --json " + options));
    const Json report = last.json();
    INFO(last.err);
    CHECK(last.status == (report["failed"] == 0 ? 0 : 1));
    return {report["compiled"], report["cached"], report["failed"]};
  }

  Outcome last;
};

/// Calls NVRTC as any other program would: with no headers and none of jitccl's options.
bool nvrtc_accepts(const std::string& path, const std::string& source) {
  const jit::SharedLibrary nvrtc({.what = "NVRTC", .chosen = path});
  int (*create)(void**, const char*, const char*, int, void*, void*) = nullptr;
  int (*compile)(void*, int, const char* const*) = nullptr;
  int (*destroy)(void**) = nullptr;
  nvrtc.bind(create, "nvrtcCreateProgram");
  nvrtc.bind(compile, "nvrtcCompileProgram");
  nvrtc.bind(destroy, "nvrtcDestroyProgram");
  void* program = nullptr;
  REQUIRE(create(&program, source.c_str(), "alone.cu", 0, nullptr, nullptr) == 0);
  const std::array options{"--std=c++20", "--gpu-architecture=sm_90a"};
  const int status = compile(program, options.size(), options.data());
  destroy(&program);
  return status == 0;
}

TEST_SUITE_BEGIN("compilers");

TEST_CASE_FIXTURE(Workshop, "all families compile once, and then serve a host with no compiler") {
  if (lacks({"sm80", "sm90", "gfx942", "gfx950", "gfx1250"})) return;
  const std::string all = kOneKernel + "--world 2,8 --jobs 2";
  environment["JITCCL_NO_COMPILE"] = "1";
  CHECK(warm(all) == Counts{10, 0, 0});
  CHECK(warm(all) == Counts{0, 10, 0});
  CHECK(warm(kOneKernel + "--world 8 --arch gfx942:sramecc+:xnack-") == Counts{0, 1, 0});

  std::multiset<std::string> archs;
  for (const Json& entry : json({"cache", "list"})) {
    archs.insert(entry["arch"].get<std::string>());
    CHECK(entry["op"] == "all_reduce");
    CHECK(entry["bytes"] == std::filesystem::file_size(entry["path"].get<std::string>()));
    CHECK(has(read_file(entry["path"].get<std::string>()), "\177ELF"));
  }
  for (const char* arch : {"sm80", "sm90", "gfx942", "gfx950", "gfx1250"})
    CHECK(archs.count(arch) == 2);

  std::filesystem::rename(folder / "cache", folder / "moved");
  environment["JITCCL_CACHE_READONLY_DIRS"] = folder / "moved";
  for (const char* name : {"JITCCL_NVRTC", "JITCCL_HIPRTC", "JITCCL_CLANG"}) {
    environment[name] = folder / "absent";
  }
  CHECK(warm(all) == Counts{0, 10, 0});
}

TEST_CASE_FIXTURE(Workshop, "a recorded list, or explain's command, warms just its kernels") {
  if (lacks({"sm90"})) return;
  const auto list = folder / "recorded.jsonl";
  for (const int world : {3, 5, 3}) {
    append_to_warm_list(list, {jit::parse_target("sm90"), {.world = world}});
  }
  CHECK(warm("--from " + list.string()) == Counts{2, 0, 0});
  const std::string command = json(words("explain --arch sm90 --world 5 " + kOneKernel))["warm"];
  REQUIRE(command.starts_with("jitccl warm "));
  CHECK(warm(command.substr(command.find("--"))) == Counts{0, 1, 0});
}

TEST_CASE_FIXTURE(Workshop, "users' code compiles for all families, from a file or a list") {
  if (lacks({"sm80", "sm90", "gfx942", "gfx950", "gfx1250"})) return;
  const std::string text = R"([](float x, i64 i, Tensor<T> a, Tensor<u8> b, bool c, u64 d) {
    return c ? gelu(x + a[i]) : log(sqrt(tanh(x))) + max(b[i % d], 1);
  })";
  const std::string ring = write("ring.cuh", read_file(JITCCL_RING));
  CHECK(warm(kOneKernel + "--world 2 --epilogue " + write("e.cuh", text)) == Counts{5, 0, 0});
  CHECK(warm("--dtype f16 --world 3 --kernel " + ring) == Counts{5, 0, 0});

  const auto list = folder / "recorded.jsonl";
  const jit::Target sm90 = jit::parse_target("sm90");
  append_to_warm_list(
      list, {sm90, {.world = 2, .code = make_code(custom::Role::epilogue, text, {"x.cpp"})}});
  append_to_warm_list(list, {sm90,
                             {.op = Op::custom,
                              .dtype = DType::f16,
                              .world = 3,
                              .code = read_code(custom::Role::kernel, ring)}});
  CHECK(warm("--from " + list.string()) == Counts{0, 2, 0});
  CHECK(warm("--op all_reduce --from " + list.string()) == Counts{0, 1, 0});
}

TEST_CASE_FIXTURE(Workshop, "every compiler reports a mistake at the user's own line") {
  if (lacks({"sm90", "gfx942", "gfx1250"})) return;
  const std::string file = write("k.cuh", R"(

    template <int World, int N>
    JITCCL_ENTRY void k(Ranks<World>&) {
      static_assert(N == 4);
    })");
  const std::string options = "--arch sm90,gfx942,gfx1250 --world 2 --kernel " + file;
  CHECK(warm(options + " --constant n=5") == Counts{0, 0, 3});
  const Json report = last.json();
  for (const Json& failure : report["failures"]) CHECK(has(failure["error"], file + ":5:"));
  CHECK(has(json(words("show --constant N=4 --kernel " + file))["text"], "/*N=*/4"));
  for (const char* wrong :
       {"", " --constant M=4", " --constant N", " --constant N=4 --algo push"}) {
    CHECK(run(words("warm " + options + wrong)).status == 2);
  }
}

TEST_CASE_FIXTURE(Workshop, "warm goes on past a failure") {
  if (lacks({"sm90"})) return;
  environment["JITCCL_HIPRTC"] = environment["JITCCL_CLANG"] = folder / "absent";
  CHECK(warm(kOneKernel + "--arch gfx942,sm90 --world 2 --jobs 1") == Counts{1, 0, 1});
  CHECK(has(last.err, "JITCCL_HIPRTC"));
}

TEST_CASE_FIXTURE(Workshop, "a kernel that is not kept has failed") {
  if (lacks({"sm90"})) return;
  SUBCASE("the cache cannot be written") {
    environment["JITCCL_CACHE_DIR"] = write("file", "") + "/cache";
  }
  SUBCASE("there is no home") {
    environment.erase("JITCCL_CACHE_DIR");
    environment.erase("HOME");
  }
  CHECK(warm(kOneKernel + "--arch sm90 --world 2") == Counts{0, 0, 1});
  CHECK(has(last.err, "warning"));
  CHECK(has(last.err, "JITCCL_CACHE_DIR"));
}

TEST_CASE_FIXTURE(Workshop, "a kernel that a later one pushes out has failed") {
  if (lacks({"sm90"})) return;
  REQUIRE(warm(kOneKernel + "--arch sm90 --world 2") == Counts{1, 0, 0});
  environment["JITCCL_CACHE_MAX_SIZE"] =
      std::to_string(json({"cache", "list"})[0]["bytes"].get<int>() + 100);
  CHECK(warm(kOneKernel + "--arch sm90 --world 2,1 --jobs 1") == Counts{1, 0, 1});
  CHECK(has(last.err, "JITCCL_CACHE_MAX_SIZE"));
}

TEST_CASE_FIXTURE(Workshop, "verify finds damage, prune removes it, and clear removes the rest") {
  if (lacks({"sm90"})) return;
  const std::string two = kOneKernel + "--arch sm90 --world 2,4";
  REQUIRE(warm(two) == Counts{2, 0, 0});
  CHECK(json({"cache", "verify"})["entries"] == 2);
  const Json entry = json({"cache", "list"})[0];
  CHECK(has(run({"cache", "list"}).out, entry["kernel"]));
  CHECK(has(run(words("show --emit key --arch sm90 --world 2 " + kOneKernel)).out, entry["key"]));

  std::filesystem::resize_file(entry["path"].get<std::string>(), 100);
  const Outcome verified = run({"cache", "verify"});
  CHECK(verified.status == 1);
  CHECK(has(verified.out, entry["path"]));
  CHECK(json({"cache", "prune"})["removed"] == 1);
  CHECK(warm(two) == Counts{1, 1, 0});
  CHECK(json({"cache", "clear"})["removed"] == 2);
  CHECK(json({"cache", "list"}).empty());
}

TEST_CASE_FIXTURE(Workshop, "show prints what the compiler made") {
  if (lacks({"sm90", "gfx1250"})) return;
  CHECK(has(json(words("show --arch sm90 --emit PTX"))["text"], ".target sm_90a"));
  CHECK(has(json(words("show --arch gfx1250 --emit asm"))["text"], "s_endpgm"));
  CHECK(has(json(words("show --arch gfx1250 --emit resources"))["text"], "registers"));
}

TEST_CASE_FIXTURE(Workshop, "the expanded source compiles on its own") {
  if (lacks({"sm90", "gfx1250"})) return;
  // This also loads NVRTC's builtins, which the loader may not find by itself.
  const auto nvrtc = jit::Jit(read_settings().jit).compiler_for(jit::parse_target("sm90"));
  CHECK(nvrtc_accepts(nvrtc.path, run(words("show --arch sm90 --emit expanded")).out));
  CHECK_FALSE(nvrtc_accepts(nvrtc.path, run(words("show --arch sm90")).out));

  environment["JITCCL_HIPRTC"] = folder / "absent";
  const Json clang = json({"doctor"})["compilers"]["gfx1250"];
  if (!clang["problem"].is_null()) {
    skip(clang["problem"].get<std::string>());
    return;
  }
  for (const std::string arch : {"gfx942", "gfx1250"}) {
    Words argv = words("-x hip -std=c++20 -O1 --offload-device-only -nogpuinc -nogpulib -S -o -");
    argv.insert(argv.begin(), {clang["path"].get<std::string>(), "--offload-arch=" + arch});
    argv.push_back(write("alone.hip", run({"show", "--arch", arch, "--emit", "expanded"}).out));
    const Outcome outcome = run_other(argv);
    INFO(outcome.err);
    CHECK(outcome.status == 0);
    CHECK(has(outcome.out, ".amdhsa_kernel all_reduce"));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace jitccl::test
