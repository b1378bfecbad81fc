// The real compilers, each given the same checks.

#include <future>

#include "jit/files.hpp"
#include "jit/process.hpp"
#include "tests/jit/fixture.hpp"
#include "tests/support/skip.hpp"

namespace jitccl::jit {
namespace {

struct Case {
  std::string target;
  std::string compiler;
  std::string multiply;  ///< Instructions, as listed.
  std::string fused;
};

/// Calls `check` for each pair of target and compiler that is installed.
template <class Check>
void for_each_compiler(const Check& check) {
  for (const Case& row : std::initializer_list<Case>{{"sm90", "NVRTC", "FMUL ", "FFMA"},
                                                     {"sm80", "NVRTC", "FMUL ", "FFMA"},
                                                     {"gfx942", "hipRTC", "_mul_f32", "_fma"},
                                                     {"gfx942", "clang", "_mul_f32", "_fma"},
                                                     {"gfx1250", "clang", "_mul_f32", "_fma"}}) {
    INFO(row.target, " with ", row.compiler);
    Fixture fixture;
    if (row.compiler == "clang") fixture.config.toolchain.hiprtc = fixture.folder / "none";
    if (row.compiler == "hipRTC") fixture.config.toolchain.clang = fixture.folder / "none";
    try {
      CHECK(fixture.run().compiler_for(parse_target(row.target)).name == row.compiler);
      check(fixture, row);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;
      test::skip(error.what());
    }
  }
}

TEST_SUITE_BEGIN("compilers");

TEST_CASE("a kernel is compiled once, to machine code with IEEE arithmetic") {
  for_each_compiler([](Fixture& fixture, const Case& row) {
    const KernelSpec spec = scale_spec(row.target);
    const Binary first = fixture.run().get(spec);
    CHECK(first.compiled);
    CHECK(first.image.starts_with("\177ELF"));

    Jit second = fixture.run();
    CHECK(second.get(spec).image == first.image);
    CHECK(second.compiles() == 0);
    const std::string assembly = second.list(spec, Listing::assembly);
    INFO(assembly);
    CHECK(has(assembly, "scale_f32"));
    CHECK(has(assembly, row.multiply));
    CHECK_FALSE(has(assembly, row.fused));

    fixture.remove_compilers();
    const auto entry = fixture.run().get(spec);
    CHECK(entry.image == first.image);
    if (row.target == "gfx942") {
      CHECK(fixture.run().get(scale_spec("gfx942:sramecc+:xnack-")).image == first.image);
    }
  });
}

TEST_CASE("a compile error shows the template's own file and line") {
  for_each_compiler([](Fixture& fixture, const Case& row) {
    fixture.config.templates["ops/scale.cuh"] += "DEVICE int broken() { return undeclared; }\n";
    check_error([&] { fixture.run().get(scale_spec(row.target)); }, ErrorCode::compile_failed,
                {row.compiler == "NVRTC" ? "ops/scale.cuh(5)" : "ops/scale.cuh:5:", "undeclared"});
  });
}

TEST_CASE("resources are those of the entry point, not of its neighbours") {
  for_each_compiler([](Fixture& fixture, const Case& row) {
    fixture.config.templates["ops/scale.cuh"] += R"(
JITCCL_KERNEL(1024, 1) scale_f32_lean(Args args) { args.data[0] = 1; }
template <int N> DEVICE void hoard(Args args) {
  __attribute__((shared)) volatile float tile[256];
  volatile float* data = args.data;
  float held[160];  // More than the registers that a block of 1024 threads leaves to each.
  tile[args.index] = data[0];
  volatile float* own = data + int(tile[0]);
#pragma unroll
  for (int i = 0; i < 160; ++i) held[i] = own[i];
#pragma unroll
  for (int i = 0; i < 160; ++i) own[i] = held[159 - i];
}
JITCCL_KERNEL(1024, 1) a_scale_f32(Args args) { args.data[0] = 2; }
)";
    KernelSpec spec = scale_spec(row.target);
    spec.function = "hoard";
    spec.max_threads = 1024;
    spec.min_blocks = row.target == "gfx1250" ? 16 : 1;
    const Resources used = fixture.run().resources(spec);
    CHECK(used.registers >= 32);
    CHECK(used.shared_bytes == 1024);
    CHECK(used.spill_bytes > 0);
    CHECK(used.stack_bytes > 0);

    const std::string lean = fixture.run().list(scale_spec(row.target), Listing::resources);
    CHECK_MESSAGE(has(lean, "spills            0 bytes"), lean);
  });
}

TEST_CASE("threads share one Jit, and each kernel is compiled once") {
  for_each_compiler([](Fixture& fixture, const Case& row) {
    Jit jit = fixture.run();
    std::array<std::future<Binary>, 6> calls;
    for (int i = 0; auto& call : calls) {
      const KernelSpec spec = scale_spec(row.target, 1 + (i++ % 2));
      call = std::async(std::launch::async, [&jit, spec] { return jit.get(spec); });
    }
    const std::array images{calls[0].get().image, calls[1].get().image};
    CHECK(images[0] != images[1]);
    for (std::size_t i = 2; i < calls.size(); ++i)
      CHECK(calls.at(i).get().image == images.at(i % 2));
    CHECK(jit.compiles() == 2);
  });
}

TEST_CASE_FIXTURE(Fixture, "a hipRTC that cannot compile the templates is passed over for clang") {
  // Its version would do, so only a compile shows it.
  config.toolchain.hiprtc = FAKE_HIPRTC;
  try {
    CHECK(run().compiler_for(parse_target("gfx942")).name == "clang");
  } catch (const Error& error) {
    test::skip(error.what());
  }
  config.toolchain.clang = folder / "none";
  check_error([&] { run().get(scale_spec("gfx942")); }, ErrorCode::unsupported,
              {"hipRTC 6.4.0", "too old"});
}

TEST_CASE("each vendor's own listings and fallbacks work") {
  for_each_compiler([](Fixture& fixture, const Case& row) {
    const KernelSpec spec = scale_spec(row.target);
    if (row.compiler == "NVRTC") {
      const std::string ptx = fixture.run().list(spec, Listing::ptx);
      CHECK(has(ptx, ".target " + spec.target.arch));
      CHECK_FALSE(has(ptx, ".ftz"));
      check_error([&] { fixture.run().get(scale_spec("sm290")); }, ErrorCode::unsupported,
                  {"sm290", "libnvrtc", "too old"});
    } else if (row.compiler == "hipRTC") {
      // A target that hipRTC does not know would crash it.
      KernelSpec unknown = spec;
      unknown.target.arch = "gfx9999";
      check_error([&] { fixture.run().get(unknown); }, ErrorCode::unsupported, {"libhiprtc"});
    } else {
      const TempFolder files;
      const auto file = files.write("alone.hip", fixture.run().list(spec, Listing::expanded));
      const auto result =
          run_process(fixture.run().compiler_for(spec.target).path,
                      {"-std=c++20", "-fsyntax-only", "-Werror", "-nogpuinc", "-nogpulib",
                       "--offload-device-only", "--offload-arch=" + row.target, file});
      CHECK_MESSAGE(result.succeeded, result.output);
      // With hipRTC in view again, gfx1250 is still served, by whichever knows it.
      fixture.config.toolchain.hiprtc.reset();
      CHECK(fixture.run().get(spec).compiled);
      CHECK_FALSE(fixture.run().get(spec).compiled);
    }
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace jitccl::jit
