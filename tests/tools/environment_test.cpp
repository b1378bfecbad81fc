#include "runtime/base/environment.hpp"

#include <doctest/doctest.h>
#include <unistd.h>

#include <jitccl/error.hpp>
#include <stdexcept>
#include <utility>
#include <vector>

#include "runtime/base/log.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl {
namespace {

using Folders = std::vector<std::filesystem::path>;
using Strings = std::vector<std::string>;

/// The settings of a process that has these variables and no others.
Settings settings_with(Strings variables) {
  std::vector<char*> pointers;
  for (std::string& variable : variables) pointers.push_back(variable.data());
  pointers.push_back(nullptr);
  struct Restore {
    char** saved;
    ~Restore() { environ = saved; }
  } const restore{std::exchange(environ, pointers.data())};
  return read_settings();
}

std::string cache_with(Strings variables) {
  return settings_with(std::move(variables)).jit.cache.directory.value_or("none");
}

TEST_CASE("the cache folder follows the XDG rules") {
  CHECK(cache_with({"HOME=/h"}) == "/h/.cache/jitccl");
  CHECK(cache_with({"HOME=/h", "XDG_CACHE_HOME=/x"}) == "/x/jitccl");
  CHECK(cache_with({"HOME=/h", "XDG_CACHE_HOME=relative"}) == "/h/.cache/jitccl");
  CHECK(cache_with({"HOME=/h", "XDG_CACHE_HOME=", "JITCCL_CACHE_DIR="}) == "/h/.cache/jitccl");
  CHECK(cache_with({"XDG_CACHE_HOME=/x", "JITCCL_CACHE_DIR=/mine"}) == "/mine");
  CHECK(cache_with({}) == "none");
}

TEST_CASE("a path may start with a tilde, and is fixed when it is read") {
  CHECK(cache_with({"HOME=/h", "JITCCL_CACHE_DIR=~/kernels"}) == "/h/kernels");
  CHECK(cache_with({"HOME=/h", "JITCCL_CACHE_DIR=~"}) == "/h");
  CHECK(cache_with({"JITCCL_CACHE_DIR=here"}) ==
        (std::filesystem::current_path() / "here").string());
}

TEST_CASE("every variable reaches its setting") {
  const Settings settings = settings_with(
      {"HOME=/h", "JITCCL_CACHE_READONLY_DIRS=/a::~/b c:", "JITCCL_CACHE_MAX_SIZE=2 GiB",
       "JITCCL_CACHE_TRUST_GROUP=Yes", "JITCCL_NO_COMPILE=1", "JITCCL_RECORD=~/list",
       "JITCCL_TIMEOUT=500ms", "JITCCL_LOG=DEBUG", "JITCCL_WORKSPACE_SIZE=8M",
       "JITCCL_TRANSPORT=VMM", "JITCCL_DEVICE= CUDA\r", "JITCCL_NVRTC=/n", "JITCCL_HIPRTC=/r",
       "JITCCL_CLANG=clang-22", "JITCCL_CUDA_DRIVER=/d"});
  CHECK(settings.jit.cache.read_only == Folders{"/a", "/h/b c"});
  CHECK(settings.jit.cache.max_bytes == std::uint64_t{2} << 30);
  CHECK(settings.jit.cache.trust_group);
  CHECK_FALSE(settings.jit.may_compile);
  CHECK(settings.record == "/h/list");
  CHECK(settings.timeout.count() == 500);
  CHECK(settings.log_level == LogLevel::debug);
  CHECK(settings.workspace_bytes == 8 << 20);
  CHECK(settings.transport == Transport::vmm);
  CHECK(settings.device == "cuda");
  CHECK(settings.jit.toolchain.nvrtc == "/n");
  CHECK(settings.jit.toolchain.hiprtc == "/r");
  CHECK(settings.jit.toolchain.clang == "clang-22");
  CHECK(settings.cuda_driver == "/d");
  CHECK(settings_with({"JITCCL_NO_COMPILE=0"}).jit.may_compile);
}

TEST_CASE("a bad value is refused by its variable's name") {
  for (const std::string variable :
       {"JITCCL_CACHE_MAX_SIZE", "JITCCL_CACHE_TRUST_GROUP", "JITCCL_NO_COMPILE", "JITCCL_TIMEOUT",
        "JITCCL_LOG", "JITCCL_WORKSPACE_SIZE", "JITCCL_TRANSPORT", "JITCCL_CACHE_DIR"}) {
    CHECK_THROWS_WITH_AS(settings_with({variable + "=~/nonsense"}),
                         doctest::Contains(variable.c_str()), Error);
  }
}

TEST_CASE("compilers are never sought in the working folder") {
  const jit::Toolchain toolchain =
      settings_with({"PATH=:/one:.:bin:/two:/one:", "CUDA_HOME=/cuda", "CUDA_PATH=cuda",
                     "ROCM_PATH=/rocm", "CONDA_PREFIX=/conda"})
          .jit.toolchain;
  const auto first = [](const Folders& all, int count) {
    return Folders(all.begin(), all.begin() + count);
  };
  CHECK(first(toolchain.library_folders, 6) == Folders{"/cuda/lib64", "/cuda/lib",
                                                       "/usr/local/cuda/lib64", "/rocm/lib",
                                                       "/opt/rocm/lib", "/conda/lib"});
  CHECK(first(toolchain.program_folders, 6) ==
        Folders{"/one", "/two", "/cuda/bin", "/usr/local/cuda/bin", "/rocm/bin", "/rocm/llvm/bin"});
}

TEST_CASE("the handler gets messages up to its level, the cache's warnings among them") {
  Strings messages;
  set_log_handler([&](LogLevel, std::string_view message) { messages.emplace_back(message); },
                  LogLevel::info);
  settings_with({}).jit.cache.warn("disk");
  log(LogLevel::info, "info");
  log(LogLevel::debug, "debug");
  set_log_handler(nullptr);
  log(LogLevel::warning, "this one is not for the handler");
  CHECK(messages == Strings{"disk", "info"});
}

TEST_CASE("a cache that is passed over is reported once in a process") {
  const test::TempDir folder;
  std::filesystem::permissions(folder.path(), std::filesystem::perms::all);
  Strings messages;
  set_log_handler([&](LogLevel, std::string_view message) { messages.emplace_back(message); });
  for (int communicator = 0; communicator < 2; ++communicator) {
    cache::Store store(settings_with({"JITCCL_CACHE_DIR=" + folder.path().string()}).jit.cache);
    for (const char* kernel : {"one", "two"}) {
      store.find_or_make({cache::digest({kernel}), {}}, [] { return cache::Entry{}; });
    }
  }
  set_log_handler(nullptr);
  REQUIRE(messages.size() == 1);
  CHECK(messages[0].starts_with("cache passed over"));
}

TEST_CASE("a handler may remove itself, and may throw") {
  int calls = 0;
  set_log_handler([&](LogLevel, std::string_view) {
    set_log_handler(nullptr);
    ++calls;
    throw std::runtime_error("full");
  });
  log(LogLevel::warning, "one");
  log(LogLevel::warning, "two");
  CHECK(calls == 1);
}

}  // namespace
}  // namespace jitccl
