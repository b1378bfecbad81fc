#include "tools/cli/gemm_selection.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/plan.hpp"
#include "runtime/dispatch/gemm/problem.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"

namespace jitccl::cli {
namespace {

/// The options of every selected call with inputs of this dtype.
std::vector<GemmOptions> options_of(const Selection& selection, const Operation& op, DType dtype) {
  static constexpr int kSomeBias = 0;
  std::vector<GemmOptions> all{{.activation = selection.activation.value_or(Activation::none),
                                .epilogue = custom::Access::handle<Epilogue>(selection.code)}};
  vary(all, &GemmOptions::tiling, tilings_of(selection));
  vary(all, &GemmOptions::layout, or_else(selection.layouts, {WeightLayout::nk, WeightLayout::kn}));
  vary(all, &GemmOptions::algorithm, selection.algorithms);
  if (gemm::of(op).reduces()) vary<const void*>(all, &GemmOptions::bias, {nullptr, &kSomeBias});
  if (gemm::is_fp8(dtype)) {
    const auto dtypes = or_else(selection.output_dtypes, {DType::f16, DType::bf16});
    vary<std::optional<DType>>(all, &GemmOptions::output_dtype, {dtypes.begin(), dtypes.end()});
  }
  return all;
}

}  // namespace

void add_gemm_options(std::vector<Option>& options, Option::Kind kind) {
  options.insert(options.end(),
                 {{"--layout", "Of a GEMM's weight: nk or kn", kind},
                  {"--tile", "Of a GEMM: MxN or MxNxK, such as 128x256", kind},
                  {"--cluster", "Blocks of a GEMM that share their loads: 1 or 2", kind},
                  {"--output-dtype", "Of an fp8 GEMM: f16 or bf16", kind},
                  {"--activation", "After a GEMM: none (default), gelu, gelu_tanh or silu"}});
}

void read_gemm_selection(const Arguments& arguments, Selection& selection) {
  selection.layouts = arguments.list("--layout", parse_layout);
  selection.tiles = arguments.list("--tile", gemm::parse_tile);
  selection.clusters = arguments.integers("--cluster", 1, gemm::kMaxCluster);
  selection.output_dtypes = arguments.list("--output-dtype", [](std::string_view word) {
    const DType dtype = parse_dtype(word);
    if (dtype == DType::f16 || dtype == DType::bf16) return dtype;
    usage_error(fmt::format("the output cannot be {}; valid values: f16, bf16", name(dtype)));
  });
  selection.activation = arguments.value("--activation", parse_activation);
  if (selection.ops.empty() || std::ranges::count(selection.ops, Kind::gemm, &Operation::kind) != 0)
    return;
  for (const char* option : {"--layout", "--tile", "--cluster", "--output-dtype"}) {
    if (arguments.has(option)) usage_error(fmt::format("{} is only for GEMMs", option));
  }
}

GemmShape parse_gemm_shape(std::string_view text) {
  const auto sides = text::parse_extents(text, "a side of a shape such as 4096x6144x12288", 0,
                                         std::int64_t{1} << 28);
  if (sides.size() == 3) return {sides[0], sides[1], sides[2]};
  usage_error(
      fmt::format("a GEMM's shape is MxNxK, such as 4096x6144x12288, not {}", text::quote(text)));
}

std::vector<Tiling> tilings_of(const Selection& selection) {
  std::vector<Tiling> all = or_else(selection.tiles, {Tiling{}});
  vary(all, &Tiling::stages, selection.stages);
  vary(all, &Tiling::cluster, selection.clusters);
  return all;
}

std::vector<WarmItem> expand_gemm(const Selection& selection, const jit::Target& target,
                                  const Operation& op, int world, std::optional<Error>& refusal) {
  std::vector<WarmItem> items;
  for (const DType dtype : op.dtypes) {
    if (std::ranges::count(or_else(selection.dtypes, {dtype}), dtype) == 0) continue;
    for (const GemmOptions& options : options_of(selection, op, dtype)) {
      if (options.algorithm != Algorithm::automatic && !op.has(options.algorithm)) {
        continue;
      }
      for (Topology& topology : topologies_of(selection, target.family, world)) {
        topology.fit(target);
        try {
          const gemm::Problem call(op, gemm::kEmptyShape, dtype, options, world);
          for (const Specialization& kernel : call.kernels(topology)) {
            items.push_back({target, kernel});
          }
        } catch (const Error& error) {
          if (!refusal) refusal = error;
        }
      }
    }
  }
  return items;
}

}  // namespace jitccl::cli
