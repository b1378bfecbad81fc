// What needs no real compiler.

#include <clocale>
#include <csignal>

#include "cache/maintenance.hpp"
#include "jit/files.hpp"
#include "jit/process.hpp"
#include "jit/shared_library.hpp"
#include "tests/jit/fixture.hpp"

namespace jitccl::jit {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

TEST_CASE("every file under templates/ is embedded, byte for byte") {
  Templates on_disk;
  for (const auto& file : fs::recursive_directory_iterator(JITCCL_TEMPLATES_DIR)) {
    if (!file.is_regular_file()) continue;
    on_disk[file.path().lexically_relative(JITCCL_TEMPLATES_DIR)] = InputFile(file).read();
  }
  CHECK(embedded_templates() == on_disk);
}

TEST_CASE_FIXTURE(Fixture, "source, expanded source and key are listed with no compiler") {
  remove_compilers();
  const KernelSpec spec = scale_spec("sm80@sm90");
  CHECK(run().list(spec, Listing::source) == R"(// scale: f32, sm80@sm90
#include "arch/sm80.cuh"
#include "ops/scale.cuh"

JITCCL_KERNEL(512, 1) scale_f32(JITCCL_ARGS(Args) args) {
  scale</*N=*/3>(args);
}
)");
  const std::string expanded = run().list(spec, Listing::expanded);
  CHECK_FALSE(has(expanded, "#include"));
  CHECK(has(expanded, "struct Args"));
  CHECK(expanded.find("struct Args") == expanded.rfind("struct Args"));
  const std::string key = run().list(spec, Listing::key);
  for (const char* input : {"arch/common.cuh", "ops/scale.cuh", "--fmad=false", "sm80@sm90"}) {
    CHECK(has(key, input));
  }
  CHECK_FALSE(has(key, folder.path().string()));
}

TEST_CASE_FIXTURE(Fixture, "a bad include or spec is an error that says where") {
  KernelSpec spec = scale_spec("sm90");
  config.templates["ops/scale.cuh"] = "#pragma once\n#include <cuda_fp16.h>\n";
  check_error([&] { run().get(spec); }, ErrorCode::compile_failed, {"ops/scale.cuh:2", "fp16"});
  spec.name = "../scale";
  check_error([&] { run().get(spec); }, ErrorCode::invalid_argument, {"../scale", "identifier"});
}

TEST_CASE_FIXTURE(Fixture, "the key follows the templates in use, the target and the compiler") {
  config.toolchain.nvrtc = FAKE_NVRTC;
  const KernelSpec spec = scale_spec("sm90");
  CHECK(run().get(spec).compiled);
  config.templates["ops/unused.cuh"] += "// changed\n";
  CHECK_FALSE(run().get(spec).compiled);
  config.templates["arch/common.cuh"] += "// changed\n";
  CHECK(run().get(spec).compiled);
  CHECK(run().get(scale_spec("sm80@sm90")).compiled);
  CHECK(run().get(spec).image == "A");
  config.toolchain.nvrtc = FAKE_NVRTC_PATCHED;  // Of the same version.
  CHECK(run().get(spec).image == "B");
}

TEST_CASE_FIXTURE(Fixture, "a moved compiler and a moved cache hit, and the hit loads nothing") {
  config.toolchain.nvrtc = FAKE_NVRTC;
  const KernelSpec spec = scale_spec("sm90");
  const std::string key = run().list(spec, Listing::key);
  REQUIRE(run().get(spec).compiled);

  fs::rename(folder / "cache", folder / "moved");
  fs::copy_file(FAKE_NVRTC, folder / "libnvrtc.so.12");
  config.cache.directory = folder / "moved";
  config.toolchain.nvrtc = folder.path();
  Jit jit = run();
  CHECK_FALSE(jit.get(spec).compiled);
  CHECK(jit.store().counters().misses == 0);
  CHECK_FALSE(loaded_library(folder / "libnvrtc.so.12"));
  CHECK(jit.list(spec, Listing::key) == key);
}

TEST_CASE_FIXTURE(Fixture, "a second Jit of the process uses the compiler that the first found") {
  config.toolchain.nvrtc = folder / "nvrtc.so";
  fs::create_symlink(FAKE_NVRTC, *config.toolchain.nvrtc);
  {
    Jit first = run();
    REQUIRE(first.get(scale_spec("sm90")).compiled);
    fs::remove(*config.toolchain.nvrtc);
    Jit second = run();
    CHECK(second.get(scale_spec("sm90", 4)).compiled);
    CHECK(first.compiles() == 1);
  }
  check_error([&] { run().get(scale_spec("sm90", 5)); }, ErrorCode::not_found, {"nvrtc.so"});
}

TEST_CASE_FIXTURE(Fixture, "a warmed cache serves a host that cannot, or may not, compile") {
  config.toolchain.nvrtc = FAKE_NVRTC;
  REQUIRE(run().get(scale_spec("sm90")).compiled);
  const auto cold = [&] { run().get(scale_spec("sm90", 4)); };
  SUBCASE("no compiler") {
    remove_compilers();
    check_error(cold, ErrorCode::not_found, {"libnvrtc.so", "no-nvrtc", "JITCCL_NVRTC"});
    check_error([&] { run().get(scale_spec("gfx942")); }, ErrorCode::not_found,
                {"libhiprtc.so", "no-hiprtc", "JITCCL_HIPRTC", "no-clang", "JITCCL_CLANG"});
  }
  SUBCASE("switched off") {
    config.toolchain.nvrtc = FAKE_NVRTC_PATCHED;
    config.may_compile = false;
    check_error(cold, ErrorCode::cache_miss, {"scale_f32", "sm90"});
  }
  CHECK(run().get(scale_spec("sm90")).image == "A");
}

TEST_CASE_FIXTURE(Fixture,
                  "an NVRTC or a cache entry that is too new for the driver is passed over") {
  const fs::path both = folder / "both";
  fs::create_directory(both);
  fs::create_symlink(FAKE_NVRTC, both / "libnvrtc.so.12");
  fs::create_symlink(FAKE_NVRTC13, both / "libnvrtc.so.13");
  config.toolchain.nvrtc = both;
  const auto get = [&] { return run().get(scale_spec("sm90")).image; };
  for (const int version : {0, 13'000}) {
    config.cuda_version = version;
    CHECK(get() == "C");
  }

  config.cuda_version = 12'080;
  config.may_compile = false;
  check_error(get, ErrorCode::cache_miss, {"only from NVRTC 13.99", "nvidia-cuda-nvrtc-cu12"});
  config.may_compile = true;
  CHECK(get() == "A");

  config.toolchain.nvrtc = FAKE_NVRTC13;
  CHECK(get() == "A");
  check_error(
      [&] { run().get(scale_spec("sm90", 4)); }, ErrorCode::unsupported,
      {"needs a driver of CUDA 13", "this one has 12.8", "pip install nvidia-cuda-nvrtc-cu12"});
}

TEST_CASE_FIXTURE(Fixture, "a compile leaves the thread's locale as it was") {
  config.toolchain.nvrtc = FAKE_NVRTC;
  const locale_t own = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  REQUIRE(own != nullptr);
  for (int n = 1; const locale_t locale : {own, LC_GLOBAL_LOCALE}) {
    ::uselocale(locale);
    CHECK(run().get(scale_spec("sm90", n++)).compiled);
    CHECK(::uselocale(nullptr) == locale);
  }
  ::freelocale(own);
}

TEST_CASE_FIXTURE(Fixture, "a kernel in a cache that is not trusted is not called missing") {
  config.toolchain.nvrtc = FAKE_NVRTC;
  REQUIRE(run().get(scale_spec("sm90")).compiled);
  const fs::path root = *config.cache.directory;
  SUBCASE("compiling is switched off") { config.may_compile = false; }
  SUBCASE("there is no compiler, and the cache is read-only") {
    remove_compilers();
    config.cache.directory.reset();
    config.cache.read_only = {root};
  }
  const ErrorCode code = config.may_compile ? ErrorCode::not_found : ErrorCode::cache_miss;
  const fs::path entry = cache::list(config.cache).at(0).path;
  for (fs::path path = entry; path != folder.path(); path = path.parent_path()) {
    fs::permissions(path, fs::perms::group_write, fs::perm_options::add);
    check_error([&] { run().get(scale_spec("sm90")); }, code,
                {"is in the cache " + root.string(), path.string() + " is not trusted",
                 "JITCCL_CACHE_TRUST_GROUP", "chmod -R"});
    check_error([&] { run().get(scale_spec("sm90", 4)); }, code,
                {config.may_compile ? "No compiler" : "is not in the cache"});
    fs::permissions(path, fs::perms::group_write, fs::perm_options::remove);
  }
  CHECK(run().get(scale_spec("sm90")).image == "A");
}

TEST_CASE_FIXTURE(Fixture, "an NVRTC that is too old is named, with its version and the target") {
  config.toolchain.nvrtc = FAKE_NVRTC;
  check_error([&] { run().get(scale_spec("sm120")); }, ErrorCode::unsupported,
              {"sm120", FAKE_NVRTC, "12.99"});
}

TEST_CASE_FIXTURE(Fixture, "a file that is not the library is an error, never a crash") {
  const TempFolder files;
  const auto get = [&] { run().get(scale_spec("sm90")); };
  for (const std::size_t size : {0, 30, 100, 5000}) {
    config.toolchain.nvrtc = files.write("cut.so", InputFile(FAKE_NVRTC).read(0, size));
    check_error(get, ErrorCode::not_found, {"cut.so is not a whole", "JITCCL_NVRTC"});
  }
  config.toolchain.nvrtc = "libm.so.6";
  check_error(get, ErrorCode::not_found, {"libm.so.6", "nvrtcVersion"});
}

TEST_CASE("a library is located where the loader finds it, or the places are named") {
  const LibrarySearch resolver{.what = "resolver", .sonames = {"libresolv.so.2"}};
  const fs::path located = locate_library(resolver);
  CHECK(fs::equivalent(located, SharedLibrary(resolver).path()));
  const LibrarySearch absent{"Absent", {"libabsent.so.1"}, "JITCCL_ABSENT", {}, {"/no/where"}};
  check_error([&] { (void)SharedLibrary(absent); }, ErrorCode::not_found,
              {"libabsent.so.1", "LD_LIBRARY_PATH", "/no/where", "JITCCL_ABSENT"});
}

TEST_CASE_FIXTURE(Fixture, "a clang that is too old, or lacks lld, is refused by name") {
  remove_compilers();
  const TempFolder files;
  const auto install = [&](const std::string& version) {
    config.toolchain.clang = files.write("clang", "#!/bin/sh\necho clang version " + version);
    fs::permissions(*config.toolchain.clang, fs::perms::owner_all);
  };
  const auto get = [&] { run().get(scale_spec("gfx1250")); };
  install("14.0.6");
  check_error(get, ErrorCode::unsupported, {"gfx1250", "14.0.6", "clang-22"});
  install("23.1.0");
  check_error(get, ErrorCode::not_found, {"lld-23"});
}

TEST_CASE_FIXTURE(Fixture, "a listing that cannot be made says what it lacks") {
  config.toolchain.nvrtc = FAKE_NVRTC;
  config.toolchain.program_folders = {folder.path()};
  check_error([&] { run().list(scale_spec("sm90"), Listing::assembly); }, ErrorCode::not_found,
              {"nvdisasm", folder.path().string()});
  check_error([&] { run().list(scale_spec("gfx942"), Listing::ptx); }, ErrorCode::invalid_argument,
              {"gfx942", "PTX"});
}

TEST_CASE("a program gets its arguments as they are, and is stopped at the deadline") {
  CHECK(run_process("/bin/echo", {"a  b", "$HOME;*"}).output == "a  b $HOME;*\n");
  CHECK(run_process("/usr/bin/head", {"-c", "300000", "/dev/zero"}).output.size() == 300000);
  CHECK_FALSE(run_process("/bin/false", {}).succeeded);
  check_error([] { run_process("/bin/sleep", {"600"}, 30ms); }, ErrorCode::system, {"30 ms"});
  check_error([] { run_process("/no/such", {}); }, ErrorCode::system, {"/no/such"});

  const auto before = std::signal(SIGCHLD, SIG_IGN);
  CHECK(run_process("/bin/echo", {"reaped"}).output == "reaped\n");
  (void)std::signal(SIGCHLD, before);
}

}  // namespace
}  // namespace jitccl::jit
