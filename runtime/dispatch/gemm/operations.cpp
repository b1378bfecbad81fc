#include "runtime/dispatch/gemm/operations.hpp"

#include <fmt/core.h>

#include <array>
#include <cctype>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/custom/epilogue.hpp"
#include "runtime/dispatch/gemm/plan.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/dispatch/registry.hpp"

namespace jitccl {
namespace gemm {
namespace {

constexpr std::array kDTypes{DType::f16, DType::bf16, DType::f8_e4m3};
// A GEMM's stage count is its pipeline's, so its methods have none.
constexpr std::array kAlgorithmRows{AlgorithmRow{Algorithm::fused, 0, "fused"},
                                    AlgorithmRow{Algorithm::unfused, 0, "plain"},
                                    AlgorithmRow{Algorithm::push, 0, "push"}};

constexpr auto kAlone = std::span(kAlgorithmRows).subspan(1, 1);
constexpr auto kMoving = std::span(kAlgorithmRows).first(2);

Specialization canonical_form(Specialization specialization) {
  if (specialization.algorithm == Algorithm::unfused) {
    specialization.op = Op::gemm;
    specialization.world = 1;
  }
  specialization.gemm.output = result_dtype(specialization);
  specialization.reduce = ReduceOp::sum;
  return specialization;
}

void validate_form(const Specialization& specialization) {
  const Operation& op = operation(specialization.op);
  const auto& [layout, output, tiling] = specialization.gemm;
  static_cast<void>(name(layout));
  if (!is_fp8(specialization.dtype)) return;
  if (layout != WeightLayout::nk) refuse(op, "fp8 weights must be stored [N, K]");
  if (output != DType::f16 && output != DType::bf16) {
    refuse(op, fmt::format("the output cannot be {}. Valid values: f16, bf16", name(output)));
  }
}

jit::KernelSpec spec_of(const jit::Target& target, const Specialization& specialization) {
  const Specialization kernel = canonical_form(specialization);
  const GemmOperation& op = of(kernel.op);
  const auto& [layout, output, chosen] = kernel.gemm;
  const bool fp8 = is_fp8(kernel.dtype);
  if (fp8 && !target.capabilities().has_fp8_gemm) refuse_fp8(target.name());
  if (!can_run(target.family, chosen, fp8, target.shared_bytes()) || !suits(chosen, layout)) {
    refuse_tiling(target.family, chosen, fp8, target.shared_bytes(), layout);
  }
  const Tiling tiling = compiled_tiling(target, chosen, fp8);
  const std::string_view loop = name(loop_of(target));
  const std::string types =
      fp8 ? fmt::format("fp8_{}", name(output)) : std::string(name(kernel.dtype));
  jit::KernelSpec spec{
      .target = target,
      .op = std::string(op.name),
      .title = fmt::format("{}: {}, weights {}, tile {}, {} stages", op.name,
                           fp8 ? fmt::format("fp8 to {}", name(output)) : types, name(layout),
                           tile_name(tiling), tiling.stages),
      .name = fmt::format("{}_{}_{}_{}_s{}_c{}", op.name, types, name(layout), tile_name(tiling),
                          tiling.stages, tiling.cluster),
      .header = fmt::format("gemm/{}.cuh", loop),
      .function = fmt::format("jitccl::gemm::{}", op.method(kernel.algorithm).function),
      .template_arguments = {fmt::format(
          "\n      jitccl::gemm::{}<jitccl::{}, jitccl::{}, jitccl::gemm::Layout::{},\n"
          "                         jitccl::gemm::Tiling<{}, {}, {}, /*Stages=*/{}, "
          "/*Cluster=*/{}>>",
          fmt::format("{:c}{}", std::toupper(loop.front()), loop.substr(1)),
          fp8 ? "f8" : name(kernel.dtype), name(output), name(layout), tiling.m, tiling.n, tiling.k,
          tiling.stages, tiling.cluster)},
      .args_type = "jitccl::GemmArgs",
      .max_threads = threads_of(target, tiling),
      .more_primitives = fmt::format("{}{}_matrix", target.is_simulated ? "sim_" : "", loop),
      .shared_bytes = shared_bytes(target.family, chosen, fp8),
  };
  if (op.signature.has_world) {
    spec.title += fmt::format(", {} rank{}", kernel.world, kernel.world == 1 ? "" : "s");
    const bool pushes = kernel.algorithm == Algorithm::push;
    spec.name += fmt::format("{}_w{}", pushes ? "_push" : "", kernel.world);
    const std::string ends =
        pushes ? fmt::format("/*Gathers=*/{}", !op.scatters_output)
               : fmt::format("jitccl::gemm::{}, jitccl::gemm::{}", op.prologue, op.epilogue);
    spec.template_arguments.push_back(fmt::format("\n      {}, /*World=*/{}", ends, kernel.world));
  }
  if (op.signature.finishes_for_peers && kernel.world > 1) custom::add_comparison(spec);
  if (kernel.code) {
    spec.template_arguments.emplace_back(custom::kEpilogueType);
    custom::add_epilogue(spec, *kernel.code, output);
  }
  return spec;
}

std::string warm_options(const Specialization& specialization) {
  const auto& [layout, output, tiling] = specialization.gemm;
  std::string options = fmt::format(" --layout {} --tile {} --stages {} --cluster {}", name(layout),
                                    tile_name(tiling), tiling.stages, tiling.cluster);
  if (is_fp8(specialization.dtype)) options += fmt::format(" --output-dtype {}", name(output));
  return warm_selectors(specialization) + options + custom::epilogue_options(specialization);
}

constexpr Dispatcher kByCosts{Kind::gemm,       gemm::plan,     gemm::explain,
                              gemm::candidates, canonical_form, validate_form,
                              spec_of,          warm_options,   custom::plain_activation};

constexpr Operation describe(Op id, std::string_view name, std::span<const AlgorithmRow> algorithms,
                             Signature signature = {}) {
  signature.args_type = "GemmArgs";
  signature.has_dtype = true;
  return {.id = id,
          .name = name,
          .dtypes = kDTypes,
          .algorithms = algorithms,
          .signature = signature,
          .dispatcher = &kByCosts};
}

}  // namespace

const GemmOperation& of(const Operation& op) {
  if (op.dispatcher != &kByCosts) refuse(op, "it is no GEMM");
  return static_cast<const GemmOperation&>(op);
}

}  // namespace gemm

// clang-format off
// prologue, epilogue, collective, gathers the input, scatters the output, peers write the output
constinit const GemmOperation kGemm{
    gemm::describe(Op::gemm, "gemm", gemm::kAlone, {.has_world = false}),
    "Local", "Store", nullptr, false, false, false};
constinit const GemmOperation kAllGatherGemm{
    gemm::describe(Op::all_gather_gemm, "all_gather_gemm", gemm::kMoving),
    "AllGather", "Store", &kAllGather, true, false, false};
constinit const GemmOperation kGemmReduceScatter{
    gemm::describe(Op::gemm_reduce_scatter, "gemm_reduce_scatter", gemm::kAlgorithmRows),
    "Local", "ReduceScatter", &kReduceScatter, false, true, false};
constinit const GemmOperation kGemmAllToAll{
    gemm::describe(Op::gemm_all_to_all, "gemm_all_to_all", gemm::kMoving),
    "Local", "AllToAll", &kAllToAll, false, false, true};
constinit const GemmOperation kGemmAllReduce{
    gemm::describe(Op::gemm_all_reduce, "gemm_all_reduce", gemm::kAlgorithmRows,
                   {.finishes_for_peers = true}),
    "Local", "AllReduce", &kAllReduce, false, false, false};
// clang-format on

}  // namespace jitccl
