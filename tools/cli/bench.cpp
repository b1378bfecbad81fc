#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "jit/text.hpp"
#include "runtime/ops/names.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/trial.hpp"
#include "tools/harness/timing.hpp"

namespace jitccl::cli {
namespace {

constexpr std::size_t kLargestPlain = 64 * kKiB;

Json time_call(harness::Rank& rank, harness::Call call, bool buffers_named, double bandwidth) {
  const std::size_t bytes = call.count * size_of(call.dtype);
  if (!buffers_named && bytes > kLargestPlain) call.buffers = harness::Buffers::registered;
  const bool registered = call.buffers == harness::Buffers::registered;
  harness::Batch batch(rank, {call});
  const harness::Measurement measured = measure(rank, batch, harness::repeats_for(bytes));

  const Operation& op = operation(call.op);
  const Topology& topology = rank.engine.topology;
  const Plan chosen =
      plan(op, topology, {bytes, registered ? Reach::registered : Reach::plain, call.algorithm});
  const int ranks_on_device = topology.placement == Placement::shared ? rank.world() : 1;
  return {{"op", op.name},
          {"dtype", name(call.dtype)},
          {"world", rank.world()},
          {"bytes", bytes},
          {"buffers", registered ? "registered" : "plain"},
          {"algorithm", name(chosen.method->algorithm)},
          {"us", measured.us},
          {"floor_us", ranks_on_device * batch.traffic(0) / bandwidth},
          {"wrong", measured.wrong},
          {"device", describe_place(rank)}};
}

void print_table(const Json& results) {
  std::vector<Row> rows{
      {"op", "dtype", "ranks", "size", "buffers", "algorithm", "us", "floor", "wrong"}};
  for (const Json& result : results) {
    rows.push_back(
        {result["op"], result["dtype"], result["world"].dump(), text::format_size(result["bytes"]),
         result["buffers"], result["algorithm"], fmt::format("{:.2f}", result["us"].get<double>()),
         fmt::format("{:.2f}", result["floor_us"].get<double>()), result["wrong"].dump()});
  }
  print(fmt::format("{}ran on {}\n", table(rows, "llrrllrrr"),
                    results.back()["device"].get<std::string>()));
}

Status bench(const Arguments& arguments, const Settings& settings) {
  const std::vector<std::uint64_t> sizes{8 * kKiB, 64 * kKiB, 256 * kKiB,
                                         kMiB,     8 * kMiB,  64 * kMiB};
  Json results = Json::array();
  double bandwidth = 0;
  bool right = true;
  for (Trial& trial : read_trials(arguments, settings, sizes)) {
    if (bandwidth == 0) {
      harness::run_ranks({1, trial.setup.settings}, [&](harness::Rank& rank) {
        bandwidth = harness::copy_bandwidth(*rank.engine.device);
      });
    }
    trial.setup.partition = true;
    harness::run_ranks(trial.setup, [&](harness::Rank& rank) {
      for (const harness::Call& call : trial.calls) {
        const Json result = time_call(rank, call, arguments.has("--buffers"), bandwidth);
        if (rank.index() != 0) continue;
        right = right && result["wrong"] == 0;
        results.push_back(result);
      }
    });
  }
  arguments.json() ? print_json(results) : print_table(results);
  return right ? Status::done : Status::failed;
}

}  // namespace

Command bench_command() {
  return {"bench", "Time an operation, and check the timed results", trial_options(), bench};
}

}  // namespace jitccl::cli
