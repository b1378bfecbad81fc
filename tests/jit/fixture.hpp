#pragma once

#include <doctest/doctest.h>

#include <jitccl/error.hpp>
#include <string>

#include "jit/jit.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::jit {

inline bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Checks that `call` throws an Error with this code, whose message holds every one of `parts`.
template <class Call>
void check_error(const Call& call, ErrorCode code, std::initializer_list<std::string_view> parts) {
  try {
    call();
    FAIL_CHECK("nothing was thrown");
  } catch (const Error& error) {
    const std::string message = error.what();
    INFO(message);
    CHECK(error.code() == code);
    for (const std::string_view part : parts) CHECK_MESSAGE(has(message, part), std::string(part));
  }
}

inline Templates small_templates() {
  const std::string arch = "#pragma once\n#include \"arch/common.cuh\"\n";
  return {{"arch/sm80.cuh", arch},
          {"arch/sm90.cuh", arch},
          {"arch/gfx942.cuh", arch},
          {"arch/gfx950.cuh", arch},
          {"arch/gfx1250.cuh", arch},
          {"ops/unused.cuh", "#error never included\n"},
          {"arch/common.cuh", R"(#pragma once
#define DEVICE __attribute__((device)) inline
#define JITCCL_KERNEL(threads, blocks) \
  extern "C" __attribute__((global, launch_bounds(threads, blocks))) void
#define JITCCL_ARGS(type) const type
struct Args { float* data; int index; };
)"},
          {"ops/scale.cuh", R"(#pragma once
#include "arch/common.cuh"
template <int N> requires (N > 0)
DEVICE void scale(Args args) { args.data[0] = args.data[1] * args.data[2] + N; }
)"}};
}

inline KernelSpec scale_spec(std::string_view target, int n = 3) {
  return {.target = parse_target(target),
          .op = "scale",
          .title = "scale: f32",
          .name = "scale_f32",
          .header = "ops/scale.cuh",
          .function = "scale",
          .template_arguments = {"/*N=*/" + std::to_string(n)},
          .args_type = "Args"};
}

/// An empty cache, the small templates, and the compilers where the set-up script puts them.
struct Fixture {
  Fixture() {
    const std::filesystem::path own = JITCCL_TOOLCHAIN_DIR;
    config.cache.directory = folder / "cache";
    config.templates = small_templates();
    config.toolchain.library_folders = {own / "cuda/lib", own / "rocm/lib", "/usr/local/cuda/lib64",
                                        "/opt/rocm/lib"};
    config.toolchain.program_folders = {"/usr/bin", own / "cuda/bin", "/usr/local/cuda/bin"};
  }

  void remove_compilers() {
    config.toolchain.nvrtc = folder / "no-nvrtc";
    config.toolchain.hiprtc = folder / "no-hiprtc";
    config.toolchain.clang = folder / "no-clang";
  }

  /// Each call stands for a new run of a program.
  [[nodiscard]] Jit run() const { return Jit(config); }

  test::TempDir folder;
  Config config;
};

}  // namespace jitccl::jit
