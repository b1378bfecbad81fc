#include "tools/cli/call.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/base/names.hpp"
#include "runtime/device/survey.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/problem.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "templates/abi.cuh"
#include "tools/cli/gemm_selection.hpp"
#include "tools/cli/selection.hpp"
#include "tools/cli/tuned.hpp"
#include "tools/harness/workload.hpp"

namespace jitccl::cli {
namespace {

constexpr int kDefaultWorld = 8;
constexpr std::size_t kDefaultBytes = std::size_t{1} << 20;

jit::Target local_target(const Settings& settings) {
  for (const BackendSummary& backend : survey_devices(settings)) {
    for (const DeviceSummary& device : backend.devices) {
      if (device.target) return *device.target;
    }
  }
  return jit::parse_target("sm90");
}

/// The user's choice; else the usual value, if the operation has it; else the operation's first.
template <class Value>
Value pick(const std::vector<Value>& chosen, std::span<const Value> offered, Value usual) {
  if (!chosen.empty()) return chosen.front();
  return offered.empty() || std::ranges::count(offered, usual) > 0 ? usual : offered.front();
}

/// The algorithm of a collective that --algo and --stages name.
Algorithm forced_algorithm(const Selection& selection, const Operation& op, Algorithm named) {
  if (selection.stages.empty()) return named;
  const int stages = selection.stages.front();
  for (const AlgorithmRow& method : op.algorithms) {
    if (method.stages != stages) continue;
    if (named == Algorithm::automatic || named == method.algorithm) return method.algorithm;
  }
  usage_error(fmt::format("--algo {} goes with --stages {}, not {}", name(named),
                          op.method(named).stages, stages));
}

void plan_collective(Call& call, const Arguments& arguments, const Selection& selection) {
  const Operation& op = *call.op;
  const Specialization usual;
  const DType dtype = pick(selection.dtypes, op.dtypes, usual.dtype);
  if (const auto shape = arguments.value("--shape", parse_shape)) {
    if (arguments.has("--bytes")) usage_error("--bytes and --shape both give the size; choose one");
    call.request.bytes = bytes_of(*shape, dtype);
  }
  call.request.algorithm = forced_algorithm(selection, op, call.request.algorithm);
  call.plan = plan(op, call.topology, call.request);
  call.specialization = {.op = op.id,
                         .algorithm = call.plan.method->algorithm,
                         .dtype = dtype,
                         .reduce = pick(selection.reductions, op.reductions, usual.reduce),
                         .world = call.topology.world,
                         .code = code_for(selection, op)};
  validate(call.specialization);
}

void plan_gemm(Call& call, const Arguments& arguments, const Selection& selection) {
  constexpr std::size_t kDefaultRows = 4096;
  Topology& topology = call.topology;
  if (arguments.has("--bytes")) usage_error("a GEMM takes --shape MxNxK, not --bytes");
  const int sharers = topology.placement == Placement::shared ? topology.world : 1;
  topology.contended = sharers > 1 && !arguments.has("--multiprocessors");
  topology.max_blocks = arguments.integer("--multiprocessors", 1, kMaxBlocks)
                            .value_or(capabilities(topology.family).multiprocessors / sharers);
  topology.fit(call.target);
  const DType dtype = pick(selection.dtypes, call.op->dtypes, DType::bf16);
  GemmOptions options{.layout = or_else(selection.layouts, {WeightLayout::nk}).front(),
                      .algorithm = call.request.algorithm,
                      .tiling = tilings_of(selection).front()};
  if (!selection.output_dtypes.empty()) options.output_dtype = selection.output_dtypes.front();
  const GemmShape usual{kDefaultRows / topology.world * topology.world, 8192, 8192};
  const gemm::Problem product(*call.op,
                              arguments.value("--shape", parse_gemm_shape).value_or(usual), dtype,
                              options, topology.world);
  call.request = product.request();
  call.plan = plan(*call.op, topology, call.request);
  call.plan.threads = gemm::threads_of(call.target, call.plan.tiling);
  call.specialization = product.specialization(call.plan.choice());
  // In an unfused pair that sums, the activation is the collective's.
  const bool sums = product.op.reduces() && topology.world > 1;
  if (!sums || call.specialization.algorithm != Algorithm::unfused) {
    call.specialization.code = code_for(selection, *call.op);
  }
}

void describe_gemm(const Call& call, Json& json) {
  const GemmForm& form = call.specialization.gemm;
  json.erase("bytes");
  json.erase("buffers");
  json["shape"] = harness::describe(
      GemmShape{call.request.bytes, call.request.product.n, call.request.product.k});
  json["output_dtype"] = name(form.output);
  json["layout"] = name(form.layout);
  json["tile"] = gemm::tile_name(form.tiling);
  json["stages"] = form.tiling.stages;
  json["cluster"] = form.tiling.cluster;
}

struct Steps {
  void (*plan)(Call& call, const Arguments& arguments, const Selection& selection);
  void (*describe)(const Call& call, Json& json);
};
constexpr ByKind<Steps> kSteps{Steps{plan_collective, [](const Call&, Json&) {}},
                               Steps{plan_gemm, describe_gemm}};

}  // namespace

std::vector<Option> call_options() {
  std::vector<Option> options = selector_options(Option::Kind::value);
  options.push_back({"--bytes", "Size of one rank's input, such as 8K or 64MiB (default 1M)"});
  options.push_back(
      {"--shape", "One rank's input, such as 128x8192; of a GEMM, MxNxK (default 4096x8192x8192)"});
  options.push_back(
      {"--multiprocessors", "Those that a rank has to itself for a GEMM (default: the usual)"});
  options.push_back({"--buffers", "plain (default), registered or registered-in-place"});
  options.push_back({"--placement", "separate: a GPU a rank (default); shared: ranks share GPUs"});
  options.push_back(
      {"--link", "Between the GPUs: nvswitch, nvlink, xgmi or pcie (default: the usual)"});
  options.insert(options.end(), {tuning_file_option(), gpu_option()});
  return options;
}

Call read_call(const Arguments& arguments, const Settings& settings) {
  const Selection selection = read_selection(arguments, &operation(Op::all_reduce));
  const Operation& op = *selection.ops.front();
  const bool shared = arguments.choice("--placement", {"separate", "shared"}) == 1;
  const auto buffer_kind =
      arguments.choice("--buffers", {kBufferKindNames.begin(), kBufferKindNames.end()});

  Call call{.op = &op};
  call.request = {.bytes = arguments.size("--bytes").value_or(kDefaultBytes),
                  .buffer_kind = static_cast<BufferKind>(buffer_kind.value_or(0)),
                  .algorithm = or_else(selection.algorithms, {Algorithm::automatic}).front()};
  call.target = selection.targets.empty() ? local_target(settings) : selection.targets.front();
  call.topology = {.family = call.target.family,
                   .world = selection.worlds.empty() ? kDefaultWorld : selection.worlds.front(),
                   .placement = shared ? Placement::shared : Placement::separate};
  call.topology.link = arguments.value("--link", parse_link).value_or(LinkKind::unknown);
  apply_tuning(call.topology, arguments, settings);
  kSteps[op.kind()].plan(call, arguments, selection);
  return call;
}

Json describe(const Call& call) {
  Json json{{"op", call.op->name}};
  if (!call.op->dtypes.empty()) json["dtype"] = name(call.specialization.dtype);
  if (!call.op->reductions.empty()) json["reduce"] = name(call.specialization.reduce);
  json["world"] = call.topology.world;
  json["bytes"] = call.request.bytes;
  json["buffers"] = kBufferKindNames.at(static_cast<int>(call.request.buffer_kind));
  json["placement"] = tuning::name_of(call.topology.placement);
  json["family"] = name(call.target.family);
  json["target"] = call.target.arch;
  json["algorithm"] = name(call.specialization.algorithm);
  json["stages"] = call.plan.method->stages;
  kSteps[call.op->kind()].describe(call, json);
  json["kernel"] = kernel_spec(call.target, call.specialization).name;
  return json;
}

}  // namespace jitccl::cli
