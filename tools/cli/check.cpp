#include <fmt/core.h>

#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "tools/cli/output.hpp"
#include "tools/cli/trial.hpp"
#include "tools/harness/batch.hpp"

namespace jitccl::cli {
namespace {

/// The ways in which one call is tried.
std::vector<harness::Call> forms_of(const harness::Call& call, bool buffers_named) {
  std::vector<harness::Call> forms(2, call);
  forms[1].in_place = true;
  forms[1].data = harness::Data::awkward;
  harness::GemmCall& gemm = forms[1].gemm;
  gemm.has_bias = gemm.keeps_input = true;
  if (gemm.scales == harness::Scales::tensor) gemm.scales = harness::Scales::vector;
  harness::MoeCall& moe = forms[1].moe;
  moe.is_ragged = moe.has_scales = moe.ids_are_i64 = true;
  if (harness::is_moe(call.op) && !moe.is_grouped) {
    harness::Call grouped = forms[1];
    grouped.moe.is_grouped = true;
    forms.push_back(grouped);
  }
  if (!buffers_named) {
    vary(forms, &harness::Call::buffers, {harness::Buffers::plain, harness::Buffers::registered});
  }
  // A shape that is quick to check would seldom get the fused kernel unasked.
  if (operation(call.op).has(Algorithm::fused) && call.algorithm == Algorithm::automatic &&
      gemm.shape.n % 8 == 0) {
    std::vector<Algorithm> all;
    for (const AlgorithmRow& row : operation(call.op).algorithms) all.push_back(row.algorithm);
    vary(forms, &harness::Call::algorithm, all);
  }
  return forms;
}

struct Tally {
  std::mutex mutex;
  std::string device;
  std::size_t tried = 0;
  std::set<std::size_t> failed;
  std::vector<std::string> mistakes;
};

void check_trial(const Trial& trial, bool buffers_named, Tally& tally) {
  std::size_t tried = 0;
  harness::run_ranks(trial.setup, [&](harness::Rank& rank) {
    std::size_t number = tally.tried;
    for (const harness::Call& call : trial.calls) {
      for (const harness::Call& form : forms_of(call, buffers_named)) {
        // The in-place forms also go through a graph.
        const auto mistakes = harness::Batch(rank, {form}).run(++number, form.in_place);
        const std::scoped_lock lock(tally.mutex);
        if (!mistakes.empty()) tally.failed.insert(number);
        for (const harness::Mistake& mistake : mistakes) tally.mistakes.push_back(mistake.text);
      }
    }
    if (rank.index() != 0) return;
    tally.device = describe_place(rank);
    tried = number;
  });
  tally.tried = tried;
}

Status check(const Arguments& arguments, const Settings& settings) {
  Tally tally;
  for (const Trial& trial :
       read_trials(arguments, settings, {{8 * kKiB, 2 * kMiB}, {840, 272, 144}})) {
    check_trial(trial, arguments.has("--buffers"), tally);
  }
  const std::size_t failed = tally.failed.size();
  if (arguments.json()) {
    print_json({{"device", tally.device},
                {"passed", tally.tried - failed},
                {"failed", failed},
                {"mistakes", tally.mistakes}});
  } else {
    for (const std::string& mistake : tally.mistakes) print(mistake + "\n");
    print(fmt::format("ran on {}\n{} passed, {} failed\n", tally.device, tally.tried - failed,
                      failed));
  }
  return failed == 0 ? Status::done : Status::failed;
}

}  // namespace

Command check_command() {
  return {"check", "Run an operation and compare its results with a reference", trial_options(),
          check};
}

}  // namespace jitccl::cli
