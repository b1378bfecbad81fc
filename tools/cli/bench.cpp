#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/problem.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/trial.hpp"
#include "tools/harness/gemm_timing.hpp"

namespace jitccl::cli {
namespace {

struct Conditions {
  harness::Method method;
  double bandwidth = 0;
};

Json time_call(harness::Rank& rank, const harness::Call& call, const Conditions& conditions) {
  const std::size_t bytes = call.count * size_of(call.dtype);
  const bool registered = call.buffers == harness::Buffers::registered;
  harness::Batch batch(rank, {call});
  const harness::Measurement measured =
      measure(rank, batch, harness::repeats_for(bytes), conditions.method);

  const Operation& op = operation(call.op);
  const Topology& topology = rank.engine.topology;
  const bool is_shared = (registered || !conditions.method.is_eager) && !call.moe.is_grouped;
  const Plan chosen =
      plan(op, topology,
           {bytes, is_shared ? BufferKind::registered : BufferKind::plain, call.algorithm});
  const int ranks_on_device = topology.placement == Placement::shared ? rank.world() : 1;
  return {{"op", op.name},
          {"dtype", name(call.dtype)},
          {"world", rank.world()},
          {"bytes", bytes},
          {"buffers", registered ? "registered" : "plain"},
          {"algorithm", name(chosen.method->algorithm)},
          {"us", measured.us},
          {"floor_us", ranks_on_device * batch.work(0).traffic / conditions.bandwidth},
          {"wrong", measured.wrong},
          {"device", describe_place(rank)}};
}

Json time_gemm(harness::Rank& rank, const harness::Call& call, const Conditions& /*conditions*/) {
  const Operation& op = operation(call.op);
  const GemmShape shape = call.gemm.shape;
  const GemmOptions options{
      .layout = call.gemm.layout, .algorithm = call.algorithm, .tiling = call.gemm.tiling};
  Request request = gemm::Problem(op, shape, call.dtype, options, rank.world()).request();
  request.has_weight_blocks = request.product.fp8 && call.gemm.scales == harness::Scales::block;
  const Plan chosen = plan(op, rank.engine.topology, request);
  const harness::GemmMeasurement measured = measure_gemm(rank, call);
  const auto or_null = [](std::optional<double> us) { return us ? Json(*us) : Json(); };
  return {{"op", op.name},
          {"dtype", name(call.dtype)},
          {"world", rank.world()},
          {"shape", harness::describe(shape)},
          {"layout", name(call.gemm.layout)},
          {"algorithm", name(chosen.method->algorithm)},
          {"tile", gemm::tile_name(chosen.tiling)},
          {"stages", chosen.tiling.stages},
          {"cluster", chosen.tiling.cluster},
          {"us", measured.us},
          {"cublas_us", or_null(measured.cublas_us)},
          {"unfused_us", or_null(measured.unfused_us)},
          {"wrong", measured.wrong},
          {"device", describe_place(rank)}};
}

struct Timing {
  Json (*time)(harness::Rank& rank, const harness::Call& call, const Conditions& conditions);
  bool needs_bandwidth;
};

const Timing& timing_of(const harness::Call& call) {
  static constexpr ByKind<Timing> kAll{Timing{time_call, true}, Timing{time_gemm, false}};
  return kAll[operation(call.op).kind()];
}

std::string time_of(const Json& us) {
  return us.is_null() ? "-" : fmt::format("{:.2f}", us.get<double>());
}

void print_tables(const Json& results) {
  std::vector<Row> collectives{
      {"op", "dtype", "ranks", "size", "buffers", "algorithm", "us", "floor", "wrong"}};
  std::vector<Row> gemms{{"op", "dtype", "ranks", "shape", "layout", "algorithm", "tile", "stages",
                          "cluster", "us", "cuBLASLt", "unfused", "wrong"}};
  for (const Json& one : results) {
    if (one.contains("shape")) {
      gemms.push_back({one["op"], one["dtype"], one["world"].dump(), one["shape"], one["layout"],
                       one["algorithm"], one["tile"], one["stages"].dump(), one["cluster"].dump(),
                       time_of(one["us"]), time_of(one["cublas_us"]), time_of(one["unfused_us"]),
                       one["wrong"].dump()});
    } else {
      collectives.push_back({one["op"], one["dtype"], one["world"].dump(),
                             text::format_size(one["bytes"]), one["buffers"], one["algorithm"],
                             time_of(one["us"]), time_of(one["floor_us"]), one["wrong"].dump()});
    }
  }
  if (collectives.size() > 1) print(table(collectives, "llrrllrrr"));
  if (gemms.size() > 1) print(table(gemms, "llrrlllrrrrrr"));
  print(fmt::format("ran on {}\n", results.back()["device"].get<std::string>()));
}

/// A run of its own, since traced kernels are slower. It is a graph, so that the hosts' pace does
/// not show, after one that is left out.
TraceSummary trace(Trial trial, const std::string& path) {
  constexpr int kTracedCalls = 5;
  trial.setup.settings.trace = true;
  TraceSummary summary;
  harness::run_ranks(trial.setup, [&](harness::Rank& rank) {
    harness::Batch batch(rank, trial.calls);
    batch.load(1);
    batch.rehearse();
    rank.comm.prepare(Op::barrier, DType::u8);
    const Queue::Replay replay = rank.queue->capture([&] {
      for (std::size_t call = 0; call < batch.size(); ++call) {
        for (int i = 0; i < kTracedCalls; ++i) batch.enqueue(call, rank.stream);
      }
    });
    rank.barrier();
    replay();
    rank.engine.timeline->drop_intervals(rank.stream);
    replay();
    TraceSummary own = rank.comm.write_trace(path);
    if (rank.index() == 0) summary = std::move(own);
  });
  return summary;
}

std::vector<Trial> trials_to_time(const Arguments& arguments, const Settings& settings) {
  const std::vector<std::uint64_t> sizes{8 * kKiB, 64 * kKiB, 256 * kKiB,
                                         kMiB,     8 * kMiB,  64 * kMiB};
  std::vector<Trial> trials = read_trials(arguments, settings, {sizes, {4096, 6144, 12288}});
  for (Trial& trial : trials) trial.setup.partition = true;
  return trials;
}

Status bench(const Arguments& arguments, const Settings& settings) {
  const std::vector<Trial> trials = trials_to_time(arguments, settings);
  Conditions conditions{{arguments.choice("--launch", {"graph", "eager"}) == 1U,
                         arguments.choice("--between", {"nothing", "kernel"}) == 1U}};
  const auto is_gemm = [](const harness::Call& call) {
    return operation(call.op).kind() == Kind::gemm;
  };
  if ((conditions.method.is_eager || conditions.method.has_kernel_between) &&
      std::ranges::any_of(trials.front().calls, is_gemm)) {
    usage_error("--launch eager and --between kernel are not for the GEMMs");
  }
  const auto path = arguments.value(
      "--trace", [](std::string_view text) { return parse_place(text, "--trace").string(); });
  if (path && trials.size() > 1) usage_error("--trace takes one --world at a time");
  // First, so that a path that cannot be written costs no long wait.
  if (path) print_note(fmt::format("wrote {}\n{}", *path, trace(trials.front(), *path).text));

  Json results = Json::array();
  bool right = true;
  for (const Trial& trial : trials) {
    if (conditions.bandwidth == 0 &&
        std::ranges::any_of(trial.calls, &Timing::needs_bandwidth, timing_of)) {
      harness::run_ranks({1, trial.setup.settings}, [&](harness::Rank& rank) {
        conditions.bandwidth = harness::copy_bandwidth(*rank.engine.device);
      });
    }
    harness::run_ranks(trial.setup, [&](harness::Rank& rank) {
      for (const harness::Call& call : trial.calls) {
        const Json result = timing_of(call).time(rank, call, conditions);
        if (rank.index() != 0) continue;
        right = right && result["wrong"] == 0;
        results.push_back(result);
      }
    });
  }
  arguments.json() ? print_json(results) : print_tables(results);
  return right ? Status::done : Status::failed;
}

}  // namespace

Command bench_command() {
  std::vector<Option> options = trial_options();
  options.push_back({"--launch", "Of the timed calls: graph (default) or eager"});
  options.push_back(
      {"--between", "What follows each call, and is timed too: nothing (default) or kernel"});
  options.push_back({"--trace", "Also write a timeline of a few calls to this file, for Perfetto"});
  return {"bench", "Time an operation, and check the timed results", options, bench};
}

}  // namespace jitccl::cli
