#include "runtime/dispatch/gemm/operations.hpp"

#include <fmt/core.h>

#include <array>
#include <cctype>

#include "runtime/base/names.hpp"
#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/gemm/plan.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"

namespace jitccl {
namespace {

constexpr std::array kDTypes{DType::f16, DType::bf16, DType::f8_e4m3};
// A GEMM's stage count is its pipeline's, so its methods have none.
constexpr std::array kAlgorithmRows{AlgorithmRow{Algorithm::fused, 0, "fused"},
                                    AlgorithmRow{Algorithm::unfused, 0, "plain"}};

constexpr Fusion kAlone{"Local", "Store", Op::gemm};
constexpr Fusion kGathering{"AllGather", "Store", Op::all_gather};
constexpr Fusion kScattering{"Local", "ReduceScatter", Op::reduce_scatter};
constexpr Fusion kExchanging{"Local", "AllToAll", Op::all_to_all};
constexpr Fusion kSumming{"Local", "AllReduce", Op::all_reduce};

constexpr Dispatcher kByCosts{gemm::plan,
                              gemm::explain,
                              gemm::canonical,
                              [](const Specialization& kernel) { return gemm::canonical(kernel).gemm.output; },
                              gemm::validate,
                              gemm::kernel_spec,
                              gemm::warm_options};

constexpr Operation describe(Op id, std::string_view name, const Fusion& fusion) {
  const bool is_plain = id == Op::gemm;
  return {.id = id,
          .name = name,
          .dtypes = kDTypes,
          .algorithms = std::span(kAlgorithmRows).subspan(is_plain ? 1 : 0),
          .signature = {.args_type = "GemmArgs", .has_dtype = true, .has_world = !is_plain},
          .fusion = &fusion,
          .dispatcher = &kByCosts};
}

}  // namespace

const Operation kGemm = describe(Op::gemm, "gemm", kAlone);
const Operation kAllGatherGemm = describe(Op::all_gather_gemm, "all_gather_gemm", kGathering);
const Operation kGemmReduceScatter =
    describe(Op::gemm_reduce_scatter, "gemm_reduce_scatter", kScattering);
const Operation kGemmAllToAll = describe(Op::gemm_all_to_all, "gemm_all_to_all", kExchanging);
const Operation kGemmAllReduce = describe(Op::gemm_all_reduce, "gemm_all_reduce", kSumming);

namespace gemm {

bool reduces(const Operation& op) {
  return operation(op.fusion->collective).signature.has_reduction;
}

Specialization canonical(Specialization specialization) {
  if (specialization.algorithm == Algorithm::unfused) {
    specialization.op = Op::gemm;
    specialization.world = 1;
  }
  if (!is_fp8(specialization.dtype)) specialization.gemm.output = specialization.dtype;
  specialization.reduce = ReduceOp::sum;
  return specialization;
}

void validate(const Specialization& specialization) {
  const Operation& op = operation(specialization.op);
  const auto& [layout, output, tiling] = specialization.gemm;
  static_cast<void>(name(layout));
  if (!is_fp8(specialization.dtype)) return;
  if (layout != WeightLayout::nk) refuse(op, "fp8 weights must be stored [N, K]");
  if (output != DType::f16 && output != DType::bf16) {
    refuse(op, fmt::format("the output cannot be {}. Valid values: f16, bf16", name(output)));
  }
}

jit::KernelSpec kernel_spec(const jit::Target& target, const Specialization& specialization) {
  const Specialization kernel = gemm::canonical(specialization);
  const Operation& op = operation(kernel.op);
  const auto& [layout, output, tiling] = kernel.gemm;
  const bool fp8 = is_fp8(kernel.dtype);
  if (!can_run(target.family, tiling, fp8, target.shared_bytes())) {
    refuse_tiling(target.family, tiling, fp8, target.shared_bytes());
  }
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
      .shared_bytes = shared_bytes(target.family, tiling, fp8),
  };
  if (op.signature.has_world) {
    spec.title += fmt::format(", {} rank{}", kernel.world, kernel.world == 1 ? "" : "s");
    spec.name += fmt::format("_w{}", kernel.world);
    spec.template_arguments.push_back(
        fmt::format("\n      jitccl::gemm::{}, jitccl::gemm::{}, /*World=*/{}", op.fusion->prologue,
                    op.fusion->epilogue, kernel.world));
  }
  return spec;
}

std::string warm_options(const Specialization& specialization) {
  const auto& [layout, output, tiling] = specialization.gemm;
  std::string options = fmt::format(" --layout {} --tile {} --stages {} --cluster {}", name(layout),
                                    tile_name(tiling), tiling.stages, tiling.cluster);
  if (is_fp8(specialization.dtype)) options += fmt::format(" --output-dtype {}", name(output));
  return options;
}

const Epilogue& activation_epilogue(Activation activation, bool adds_bias) {
  static const auto kAll = [] {
    std::array<std::array<Epilogue, 2>, kActivations.size()> all;
    for (const Activation one : kActivations) {
      const std::string_view function = one == Activation::none ? "" : name(one);
      auto& [plain, biased] = all.at(static_cast<int>(one));
      const CodeOrigin origin{"the built-in activation"};
      if (one != Activation::none) {
        plain = Epilogue(fmt::format("[](float x, i64) {{ return {}(x); }}", function), origin);
      }
      biased =
          Epilogue(fmt::format("[](float x, i64 i, Tensor<T> bias) {{\n"
                               "  return {}(bias.size() != 0 ? x + bias[i % bias.size()] : x);\n"
                               "}}",
                               function),
                   origin);
    }
    return all;
  }();
  static_cast<void>(name(activation));
  return kAll.at(static_cast<int>(activation)).at(adds_bias ? 1 : 0);
}

}  // namespace gemm
}  // namespace jitccl
