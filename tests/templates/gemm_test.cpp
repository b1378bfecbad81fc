// The real compilers' machine code for the GEMMs.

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
  if (family == jit::Family::sm80) return "HMMA.16816.F32";
  return gemm::is_fp8(dtype) ? "QGMMA" : "HGMMA";
}

/// Every kernel that the dispatcher can pick for some worlds.
std::vector<Specialization> kernels_of(jit::Family family, const std::vector<int>& worlds) {
  std::vector<Specialization> all;
  const auto add = [&](const Operation& op, int world, DType dtype, WeightLayout layout,
                       DType output) {
    const Request request{.algorithm = op.algorithms.front().algorithm,
                          .product = {.fp8 = gemm::is_fp8(dtype)}};
    for (const Choice& choice : gemm::reachable_choices(op, {family, world}, request)) {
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
      CHECK(jit.resources(spec).shared_bytes <=
            (bench.target.family == jit::Family::gfx942 ? 64 : 320) * kKiB);
    }
    check_clean(check_gemm(jit, spec, kernel.op != Op::gemm,
                           instruction_of(bench.target.family, kernel.dtype)));
  }
}

TEST_CASE("each GEMM keeps the rules, with its family's matrix instruction" *
          doctest::test_suite("gemm")) {
  for_each_compiler([](const Bench& bench) {
    // Of each operation the first, whose tile needs the most registers, and of some another.
    const auto all = kernels_of(bench.target.family, {kMaxRanks});
    std::vector<Specialization> sample;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (i == 0 || all[i].op != all[i - 1].op || (i + bench.index) % 37 == 0)
        sample.push_back(all[i]);
    }
    check_gemms(bench, sample);
  });
}

// It takes an hour, so it runs only when asked for. docs/support.md has the command.
TEST_CASE("every GEMM that the dispatcher can pick keeps the rules" *
          doctest::test_suite("exhaustive") * doctest::skip()) {
  for_each_compiler([](const Bench& bench) {
    SUBCASE(fmt::format("{} {}", name(bench.target.family), bench.compiler.name).c_str()) {
      check_gemms(bench, kernels_of(bench.target.family, {2, 3, 4, 5, 6, 7, 8}));
    }
  });
}

}  // namespace
}  // namespace jitccl::test
