#include "tools/cli/trial.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "jit/text.hpp"
#include "runtime/base/dtypes.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/problem.hpp"
#include "templates/moe_abi.cuh"
#include "tools/cli/gemm_selection.hpp"

namespace jitccl::cli {
namespace {

using harness::kUsualHidden;
using harness::splits_input;
using harness::takes_tokens;

harness::Buffers parse_buffers(std::string_view text) {
  if (text::fold(text) == "plain") return harness::Buffers::plain;
  if (text::fold(text) == "registered") return harness::Buffers::registered;
  usage_error(
      fmt::format("unknown buffers {}; valid values: plain, registered", text::quote(text)));
}

std::vector<Algorithm> algorithms_of(const Selection& selection, const Operation& op) {
  std::vector<Algorithm> algorithms;
  const auto& named = selection.algorithms;
  const bool left_open = named.empty() || std::ranges::count(named, Algorithm::automatic) != 0;
  if (left_open && selection.stages.empty()) algorithms.push_back(Algorithm::automatic);
  for (const AlgorithmRow& method : op.algorithms) {
    const bool wanted = std::ranges::count(named, method.algorithm) != 0 ||
                        (left_open && !selection.stages.empty());
    if (wanted &&
        std::ranges::count(or_else(selection.stages, {method.stages}), method.stages) != 0) {
      algorithms.push_back(method.algorithm);
    }
  }
  return algorithms;
}

std::vector<Extents> shapes_of(const Arguments& arguments, const harness::Call& call, int world,
                               const std::vector<std::uint64_t>& usual_sizes) {
  if (call.op == Op::barrier) return {{0}};
  std::vector<Extents> shapes = arguments.list("--shape", parse_shape);
  const bool named = arguments.has("--bytes") || arguments.has("--shape");
  for (const std::uint64_t bytes : named ? arguments.sizes("--bytes") : usual_sizes) {
    std::size_t count = bytes / size_of(call.dtype);
    if (bytes % size_of(call.dtype) != 0 || count > kMaxElements) {
      usage_error(fmt::format("--bytes {} is not a whole number of {} elements, up to 2^36", bytes,
                              name(call.dtype)));
    }
    if (!named && splits_input(call.op)) count -= count % world;
    const std::size_t hidden = std::gcd(count, kUsualHidden);
    shapes.push_back(takes_tokens(call.op) ? Extents{count / hidden, hidden} : Extents{count});
  }
  return shapes;
}

harness::Call with_shape(harness::Call call, const Extents& extents, int dim, int world) {
  const Operation& op = operation(call.op);
  const Shape shape{std::span(extents)};
  if (takes_tokens(call.op)) dim = -1;
  call.count = part_of(op, shape, 0, 1, call.dtype).total() / size_of(call.dtype);
  call.rows = part_of(op, shape, dim, splits_input(call.op) ? world : 1, call.dtype).count;
  if (takes_tokens(call.op) && call.count == 0 && extents.back() != 0) call.rows = 0;
  return call;
}

template <class T>
std::vector<T> offered(const std::vector<T>& chosen, std::span<const T> valid) {
  std::vector<T> values;
  std::ranges::copy_if(chosen, std::back_inserter(values),
                       [&](T value) { return std::ranges::count(valid, value) != 0; });
  return values;
}

harness::MoeCall routing_of(const Arguments& arguments, const Selection& selection, int world) {
  for (const char* option : {"--top-k", "--experts", "--routing", "--grouped"}) {
    if (arguments.has(option) &&
        std::ranges::none_of(selection.ops, harness::is_moe, &Operation::id)) {
      usage_error(fmt::format("{} is only for the operations of a mixture of experts", option));
    }
  }
  const harness::MoeCall usual;
  const int most_experts = world * static_cast<int>(kMaxLocalExperts);
  return {.top_k = arguments.integer("--top-k", 1, kMaxTopK).value_or(usual.top_k),
          .experts = arguments.integer("--experts", 1, most_experts).value_or(usual.experts),
          .is_skewed = arguments.choice("--routing", {"even", "skewed"}) == 1U,
          .is_grouped = arguments.has("--grouped"),
          .has_scales = arguments.choice("--scales", {"none", "block"}) == 1U};
}

std::vector<harness::Call> calls_of(const Arguments& arguments, const Selection& selection,
                                    const Operation& op, int world, const UsualSizes& usual) {
  if (selection.activation) usage_error("--activation is only for GEMMs here");
  if (arguments.has("--scales") && op.id != Op::moe_dispatch) {
    usage_error("--scales is only for GEMMs and moe_dispatch");
  }
  const int most = Shape::kMaxDims;
  const int dim = arguments.integer("--dim", -most, most - 1).value_or(0);
  std::vector<harness::Call> calls;
  const auto dtypes = op.dtypes.empty() || selection.dtypes.empty()
                          ? std::vector{DType::bf16}
                          : offered(selection.dtypes, op.dtypes);
  for (const DType dtype : dtypes) {
    const harness::Call call{
        .op = op.id, .dtype = dtype, .moe = routing_of(arguments, selection, world)};
    for (const Extents& shape : shapes_of(arguments, call, world, usual.bytes)) {
      calls.push_back(with_shape(call, shape, op.id == Op::barrier ? 0 : dim, world));
    }
  }
  vary(calls, &harness::Call::reduce, offered(selection.reductions, op.reductions));
  // Of several reductions, each takes the dtypes that it can. If none can, the call says why.
  const auto is_valid = [](const harness::Call& call) {
    return is_defined(call.reduce, call.dtype);
  };
  if (std::ranges::any_of(calls, is_valid)) std::erase_if(calls, std::not_fn(is_valid));
  vary(calls, &harness::Call::buffers, arguments.list("--buffers", parse_buffers));
  if (harness::is_norm(op.id)) {
    const auto fp8 = arguments.choice("--fp8", {"none", "static", "token", "block"});
    vary(calls, &harness::Call::fp8, {static_cast<harness::Fp8>(fp8.value_or(0))});
  }
  const std::vector<Algorithm> algorithms = algorithms_of(selection, op);
  if (algorithms.empty()) return {};
  vary(calls, &harness::Call::algorithm, algorithms);
  return calls;
}

std::vector<harness::Call> gemm_calls_of(const Arguments& arguments, const Selection& selection,
                                         const Operation& op, int world, const UsualSizes& sizes) {
  using harness::GemmCall;
  if (arguments.has("--bytes")) usage_error("a GEMM takes --shape MxNxK, not --bytes");
  GemmShape usual = sizes.shape;
  usual.m -= usual.m % world;
  const auto scales = arguments.choice("--scales", {"tensor", "vector", "block"});
  std::vector<GemmCall> forms{{.activation = selection.activation.value_or(Activation::none),
                               .scales = static_cast<harness::Scales>(scales.value_or(0))}};
  vary(forms, &GemmCall::shape, or_else(arguments.list("--shape", parse_gemm_shape), {usual}));
  vary(forms, &GemmCall::layout, selection.layouts);
  vary(forms, &GemmCall::fp8_output, selection.output_dtypes);
  vary(forms, &GemmCall::tiling, tilings_of(selection));
  std::vector<harness::Call> calls{{.op = op.id}};
  vary(calls, &harness::Call::gemm, forms);
  vary(calls, &harness::Call::dtype, selection.dtypes);
  vary(calls, &harness::Call::buffers, arguments.list("--buffers", parse_buffers));
  vary(calls, &harness::Call::algorithm, selection.algorithms);
  std::erase_if(calls, [&](const harness::Call& call) {
    return std::ranges::count(op.dtypes, call.dtype) == 0 ||
           (call.algorithm != Algorithm::automatic && !op.has(call.algorithm));
  });
  // A wrong shape is refused before any memory is allocated for it.
  const bool has_fp8 = std::ranges::any_of(calls, gemm::is_fp8, &harness::Call::dtype);
  for (const harness::Call& call : calls) {
    GemmOptions options{.layout = call.gemm.layout, .algorithm = call.algorithm};
    if (!has_fp8 && !selection.output_dtypes.empty()) options.output_dtype = call.gemm.fp8_output;
    static_cast<void>(gemm::Problem(op, call.gemm.shape, call.dtype, options, world));
  }
  return calls;
}

constexpr ByKind<decltype(&calls_of)> kCallsOf{&calls_of, &gemm_calls_of};

}  // namespace

std::vector<Option> trial_options() {
  std::vector<Option> options = selector_options(Option::Kind::list);
  std::erase_if(options, [](const Option& option) { return option.name == "--arch"; });
  options.insert(
      options.end(),
      {{"--device", "auto (default), cuda, hip, or sim:FAMILY; cuda:sm80 picks other templates"},
       {"--shape", "One rank's input, such as 128x8192; of a GEMM, its product as MxNxK",
        Option::Kind::list},
       {"--bytes", "Size of one rank's input, such as 8K,64M", Option::Kind::list},
       {"--dim", "The dimension of --shape to join or split; -1 is the last (default 0)"},
       {"--fp8", "For the fused norms: none (default), static, token or block"},
       {"--scales", "Of an fp8 GEMM: tensor (default), vector or block; of moe_dispatch: block"},
       {"--top-k", "The experts that each token picks (default 8)"},
       {"--experts", "Of all ranks together (default 256)"},
       {"--routing", "even (default), or skewed: a quarter of the experts get half of the picks"},
       {"--grouped", "The experts' rows are grouped by expert", Option::Kind::flag},
       {"--buffers", "plain, registered", Option::Kind::list},
       {"--transport", "auto (default), ipc or vmm"}});
  return options;
}

std::vector<Trial> read_trials(const Arguments& arguments, const Settings& settings,
                               const UsualSizes& usual) {
  harness::allow_many_streams();
  const Selection selection = read_selection(arguments, &operation(Op::all_reduce));
  harness::Setup setup{.settings = settings};
  setup.settings.device =
      arguments.value("--device", [](std::string_view text) { return std::string(text); })
          .value_or(settings.device);
  setup.settings.transport =
      arguments.value("--transport", parse_transport).value_or(settings.transport);

  std::vector<Trial> trials;
  const int usual_world = selection.ops == std::vector{&operation(Op::gemm)} ? 1 : 2;
  for (const int world : or_else(selection.worlds, {usual_world})) {
    setup.world = world;
    Trial& trial = trials.emplace_back(setup);
    for (const Operation* op : selection.ops) {
      std::ranges::copy(kCallsOf[op->kind()](arguments, selection, *op, world, usual),
                        std::back_inserter(trial.calls));
    }
    if (trial.calls.empty())
      usage_error("no call matches all of --op, --dtype, --algo and --stages");
  }
  return trials;
}

std::string describe_place(const harness::Rank& rank) {
  const Topology& topology = rank.engine.topology;
  std::string_view sharing;
  if (topology.placement == Placement::shared) {
    sharing = topology.contended ? ", ranks sharing a GPU" : ", ranks on partitions of one GPU";
  }
  return fmt::format("{}{}", rank.comm.device_name(), sharing);
}

}  // namespace jitccl::cli
