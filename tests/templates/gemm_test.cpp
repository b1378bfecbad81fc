// The real compilers' machine code for the GEMMs.

#include <clocale>

#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/plan.hpp"
#include "templates/abi.cuh"
#include "tests/templates/bench.hpp"

namespace jitccl::test {
namespace {

std::string instruction_of(jit::Family family, DType dtype) {
  const std::string type = gemm::is_fp8(dtype) ? "fp8_fp8" : dtype == DType::f16 ? "f16" : "bf16";
  const int depth = gemm::is_fp8(dtype) ? 32 : 16;
  if (family == jit::Family::gfx942) return fmt::format("v_mfma_f32_16x16x{}_{}", depth, type);
  if (family == jit::Family::gfx1250) return fmt::format("v_wmma_f32_16x16x{}_{}", 2 * depth, type);
  if (family == jit::Family::gfx950) {
    return gemm::is_fp8(dtype) ? "v_mfma_f32_16x16x128_f8f6f4" : "v_mfma_f32_16x16x32_" + type;
  }
  if (family == jit::Family::sm80) return gemm::is_fp8(dtype) ? "MMA.168" : "HMMA.16816.F32";
  return gemm::is_fp8(dtype) ? "QGMMA" : "HGMMA";
}

/// Every kernel that the dispatcher can pick for some worlds.
std::vector<Specialization> kernels_of(const jit::Target& target, const std::vector<int>& worlds) {
  std::vector<Specialization> all;
  const auto add = [&](const Operation& op, int world, DType dtype, WeightLayout layout,
                       DType output) {
    const Request request{.product = {.fp8 = gemm::is_fp8(dtype)}, .layout = layout};
    Topology topology{target.family, world};
    topology.fit(target);
    for (const Choice& choice : gemm::reachable_choices(op, topology, request)) {
      if (choice.algorithm == Algorithm::unfused && op.id != Op::gemm) continue;
      all.push_back(
          {op.id, choice.algorithm, dtype, ReduceOp::sum, world, {layout, output, choice.tiling}});
    }
  };
  for (const Operation* op : operations(jitccl::Kind::gemm)) {
    for (const int world : op->id == Op::gemm ? std::vector{1} : worlds) {
      for (const DType dtype : op->dtypes) {
        add(*op, world, dtype, WeightLayout::nk, DType::bf16);
        add(*op, world, dtype, gemm::is_fp8(dtype) ? WeightLayout::nk : WeightLayout::kn,
            DType::f16);
      }
    }
  }
  return all;
}

void check_gemms(const Bench& bench, const std::vector<Specialization>& kernels) {
  jit::Jit jit(bench.config);
  for (const Specialization& kernel : kernels) {
    const jit::KernelSpec spec = kernel_spec(bench.target, kernel);
    INFO(spec.name);
    if (bench.amd()) {
      CHECK(jit.resources(spec).shared_bytes <= bench.target.shared_bytes() + kKiB);
    }
    check_clean(check_gemm(jit, spec, kernel.op != Op::gemm,
                           instruction_of(bench.target.family, kernel.dtype)));
  }
}

TEST_CASE("each GEMM keeps the rules, with its family's matrix instruction" *
          doctest::test_suite("gemm")) {
  for_each_compiler([](const Bench& bench) {
    // Of each operation the first, whose tile needs the most registers, and of some another.
    const auto all = kernels_of(bench.target, {kMaxRanks});
    std::vector<Specialization> sample;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (i == 0 || all[i].op != all[i - 1].op || (i + bench.index) % 59 == 0)
        sample.push_back(all[i]);
    }
    check_gemms(bench, sample);
  });
}

TEST_CASE("Ada and Blackwell multiply fp8, and Blackwell starts early" *
          doctest::test_suite("gemm")) {
  for_each_compiler([](Bench bench) {
    if (bench.target.family != jit::Family::sm80) return;
    for (const std::string arch : {"sm89", "sm100", "sm120"}) {
      INFO(arch);
      bench.target = jit::parse_target(arch);
      const auto all = kernels_of(bench.target, {});
      const auto first = std::ranges::find_if(all, gemm::is_fp8, &Specialization::dtype);
      check_gemms(bench, {first, first + 2});
      const auto barrier = kernel_spec(bench.target, barrier_specialization());
      const std::string ptx = jit::Jit(bench.config).list(barrier, jit::Listing::ptx);
      CHECK((ptx.find("griddepcontrol.wait") != std::string::npos) ==
            bench.target.capabilities().has_pdl);
    }
  });
}

TEST_CASE("with the NVRTCs of CUDA 12 too, the largest kernels neither spill nor serialise" *
          doctest::test_suite("gemm")) {
  const TempDir folder;
  for (const std::string release : {"12.4", "12.6", "12.8"}) {
    INFO("NVRTC ", release);
    jit::Config config = read_settings().jit;
    config.cache = {.directory = folder.path()};
    config.toolchain.nvrtc = std::filesystem::path(JITCCL_TOOLCHAIN_DIR) / "nvrtc" / release;
    if (!exists(*config.toolchain.nvrtc)) {
      skip("tools/setup.sh --tests fetches the NVRTCs of CUDA 12");
      return;
    }
    const Bench bench{.config = config, .target = jit::parse_target("sm90")};
    jit::Jit jit(config);
    REQUIRE(jit.compiler_for(bench.target).version == release);
    const auto all = kernels_of(bench.target, {kMaxRanks});
    const locale_t locale = ::uselocale(nullptr);
    check_gemms(bench,
                {all.front(), *std::ranges::find(all, Op::all_gather_gemm, &Specialization::op)});
    for (const auto& [op, algorithm, world] :
         {std::tuple(Op::all_reduce, Algorithm::push, kMaxRanks),
          {Op::all_reduce_rmsnorm, Algorithm::push, kMaxRanks},
          {Op::moe_all_reduce_rmsnorm, Algorithm::push_two_stage, 4},
          {Op::all_to_all, Algorithm::write, 4}}) {
      check_clean(bench.kernel(canonical({op, algorithm, DType::bf16, ReduceOp::sum, world})));
    }
    // Resources are those of the entry point, so the kernel that compares takes its place.
    jit::KernelSpec compare = kernel_spec(bench.target, barrier_specialization());
    const jit::Companion companion = compare.companion.value_or(jit::Companion{});
    compare.function = companion.function;
    compare.args_type = companion.args_type;
    CHECK(jit.resources(compare).spill_bytes == 0);
    CHECK(::uselocale(nullptr) == locale);
  }
}

// It takes an hour, so it runs only when asked for. docs/support.md has the command.
TEST_CASE("every GEMM that the dispatcher can pick keeps the rules" *
          doctest::test_suite("exhaustive") * doctest::skip()) {
  for_each_compiler([](const Bench& bench) {
    SUBCASE(fmt::format("{} {}", name(bench.target.family), bench.compiler.name).c_str()) {
      check_gemms(bench, kernels_of(bench.target, {2, 3, 4, 5, 6, 7, 8}));
    }
  });
}

}  // namespace
}  // namespace jitccl::test
