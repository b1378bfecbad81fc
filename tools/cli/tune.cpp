#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/tuning/file.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/progress.hpp"
#include "tools/cli/trial.hpp"
#include "tools/cli/tune_job.hpp"
#include "tools/harness/stopwatch.hpp"
#include "tools/harness/sweep.hpp"

namespace jitccl::cli {
namespace {

using harness::Series;
using tuning::Sample;
using tuning::Verdict;

/// Fills the cache on all cores. The ranks would compile one kernel at a time.
void compile_kernels(const TuneJob& job) {
  const jit::Target& target = job.device->info().target;
  std::vector<jit::KernelSpec> specs;
  for (const int world : job.worlds) {
    for (const Series& series : job.series) {
      const Operation& op = *series.op;
      Topology any{.family = target.family, .world = world};
      any.fit(target);
      for (const Choice& choice : candidates(op, any, series.product.fp8)) {
        const Specialization kernel{op.id, choice.algorithm,         job.dtype, ReduceOp::sum,
                                    world, {.tiling = choice.tiling}};
        jit::KernelSpec spec = kernel_spec(target, canonical(kernel));
        if (std::ranges::count(specs, spec.name, &jit::KernelSpec::name) == 0)
          specs.push_back(std::move(spec));
      }
    }
  }
  jit::Config config = job.settings.jit;
  config.cuda_version = job.device->info().cuda_version;
  jit::Jit jit(config);
  std::atomic<std::size_t> next = 0;
  const std::size_t cores = std::max(1U, std::thread::hardware_concurrency());
  harness::run_threads(static_cast<int>(std::min(cores, specs.size())), [&](int /*worker*/) {
    for (std::size_t index = next++; index < specs.size(); index = next++) {
      try {
        jit.get(specs[index]);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it fails again, as a candidate.
      }
    }
  });
}

std::size_t count_steps(const TuneJob& job) {
  std::size_t steps = 0;
  for (const Series& series : job.series)
    steps += (series.rows.empty() ? job.sizes : series.rows).size();
  return steps * job.worlds.size();
}

Json with_sample(Json json, const Sample& sample) {
  json["algorithm"] = name(sample.choice.algorithm);
  if (const Tiling& tiling = sample.choice.tiling; tiling.m != 0) {
    json["tile"] = gemm::tile_name(tiling);
    json["stages"] = tiling.stages;
    json["cluster"] = tiling.cluster;
  } else {
    json["threads"] = sample.choice.threads;
  }
  json["blocks"] = sample.blocks;
  json["us"] = sample.us;
  return json;
}

std::string summary_of(const Choice& choice, int blocks) {
  const Tiling& tiling = choice.tiling;
  if (tiling.m == 0) return fmt::format("{} {}x{}", name(choice.algorithm), blocks, choice.threads);
  return fmt::format("{} {} s{} c{}", name(choice.algorithm), gemm::tile_name(tiling),
                     tiling.stages, tiling.cluster);
}
std::string summary_of(const Sample& sample) { return summary_of(sample.choice, sample.blocks); }

std::string size_of(const Series& series, std::size_t size) {
  if (series.rows.empty()) return text::format_size(size);
  return harness::describe(GemmShape{size, series.product.n, series.product.k});
}

Json call_of(const Series& series, int world, std::size_t bytes) {
  Json call{{"op", series.op->name}, {"world", world}};
  if (series.rows.empty()) {
    call["bytes"] = bytes;
  } else {
    call["shape"] = size_of(series, bytes);
  }
  call["buffers"] = kBufferKindNames.at(static_cast<int>(series.buffer_kind));
  return call;
}

std::string describe(const Series& series, int world, std::size_t bytes) {
  return fmt::format("{}, {}, {}, {}", series.op->name, count_of(world, "rank"),
                     kBufferKindNames.at(static_cast<int>(series.buffer_kind)),
                     size_of(series, bytes));
}

/// What rank 0 has seen, in both forms at once.
class Report {
 public:
  explicit Report(const TuneJob& job) : job_(job), progress_(count_steps(job)) {}

  void add(const harness::Rank& rank, const Series& series) {
    const Verdict& verdict = series.verdicts.back();
    const Json call = call_of(series, rank.world(), verdict.bytes);
    for (const Sample& sample : verdict.samples) {
      measurements_.push_back(with_sample(call, sample));
      measurements_.back()["careful"] = sample.effort == tuning::Effort::careful;
    }
    const Sample best = verdict.winner.value_or(verdict.built_in);
    Json result = with_sample(call, best);
    result["tuned"] = verdict.winner.has_value();
    result["built_in"] = with_sample(Json::object(), verdict.built_in);
    result["device"] = describe_place(rank);
    results_.push_back(std::move(result));
    rows_.push_back({call["op"], std::to_string(rank.world()), call["buffers"],
                     size_of(series, verdict.bytes), summary_of(verdict.built_in),
                     fmt::format("{:.2f}", verdict.built_in.us),
                     verdict.winner ? summary_of(best) : "-",
                     verdict.winner ? fmt::format("{:.2f}", best.us) : "-"});
    for (const Choice& choice : verdict.wrong) {
      add(rank.world(), {&series, verdict.bytes, choice, "the results are wrong"});
    }
    progress_.step(describe(series, rank.world(), verdict.bytes));
  }

  void add(int world, const harness::Setback& setback) {
    Json failure{{"world", world}};
    std::string where = count_of(world, "rank");
    if (setback.series != nullptr) {
      failure = call_of(*setback.series, world, setback.bytes);
      where = describe(*setback.series, world, setback.bytes);
    }
    if (const auto& choice = setback.choice) {
      failure = with_sample(failure, {*choice, choice->max_blocks});
      failure.erase("us");
      where += ", " + summary_of(*choice, choice->max_blocks);
    }
    failure["error"] = setback.error;
    failures_.push_back(std::move(failure));
    print_note(fmt::format("jitccl: {}: {}", where, setback.error));
  }

  void note_saved() { saved_ = job_.output.value_or("").string(); }

  [[nodiscard]] Status finish(bool as_json) const {
    if (as_json) {
      print_json({{"file", saved_.empty() ? Json() : Json(saved_)},
                  {"failures", failures_},
                  {"results", results_},
                  {"measurements", measurements_}});
    } else if (!results_.empty()) {
      print(fmt::format(
          "{}shapes are blocks x threads, or a tile with its stages and cluster; ran on {}\n",
          table(rows_, "lrlrlrlr"), results_.back()["device"].get<std::string>()));
      if (!saved_.empty()) print(fmt::format("wrote {}\n", saved_));
    }
    return failures_.empty() ? Status::done : Status::failed;
  }

 private:
  const TuneJob& job_;
  Progress progress_;
  Json measurements_ = Json::array();
  Json results_ = Json::array();
  Json failures_ = Json::array();
  std::vector<Row> rows_{{"op", "ranks", "buffers", "size", "built-in", "us", "tuned", "us"}};
  std::string saved_;
};

void save(const std::string& path, const tuning::Machine& machine, const std::vector<Series>& all,
          const TuneJob& job) {
  tuning::update(path, [&](std::string_view old) {
    std::string text(old);
    for (const Series& series : all) {
      const bool is_whole = series.rows.empty() && series.verdicts.size() == job.sizes.size();
      text = tuning::merge(text, path, machine, *series.op,
                           findings_of(series.verdicts, series.buffer_kind,
                                       job.open_ended && is_whole, series.product));
    }
    return text;
  });
}

void start_ranks(const TuneJob& job, int world, const std::function<void(harness::Rank&)>& body) {
  if (!job.membership) {
    harness::run_ranks({.world = world, .settings = job.settings, .partition = true}, body);
    return;
  }
  harness::Rank rank(
      std::make_shared<Engine>(*job.membership, job.settings, [&] { return job.device; }));
  if (rank.index() == 0) compile_kernels(job);
  body(rank);
}

/// Returns whether this process saw the sweep through without a setback.
bool tune_world(const TuneJob& job, int world, Report& report) {
  const int lead = job.membership ? job.membership->rank : 0;
  std::vector<Series> all = job.series;
  std::optional<tuning::Machine> machine;
  bool smooth = true;
  const auto on_verdict = [&](const harness::Rank& rank, const Series& series) {
    if (lead != 0) return;
    machine = tuning::Machine::of(rank.engine.device->info().name, rank.engine.topology);
    report.add(rank, series);
  };
  const auto on_setback = [&](const harness::Setback& setback) {
    smooth = false;
    report.add(world, setback);
  };
  const auto make_stopwatch = [&](harness::Rank& rank, const Series& series) {
    return std::make_unique<harness::DeviceStopwatch>(
        rank, *series.op, job.dtype, series.buffer_kind, series.product, job.hidden);
  };
  run_sweep({.sizes = job.sizes,
             .space = job.space,
             .start = [&](const auto& body) { start_ranks(job, world, body); },
             .can_restart = !job.membership,
             .lead = lead,
             .make_stopwatch = make_stopwatch,
             .on_verdict = on_verdict,
             .on_setback = on_setback},
            all);
  if (!machine || !job.output) return smooth;
  try {
    save(job.output->string(), *machine, all, job);
    report.note_saved();
  } catch (const std::exception& error) {
    on_setback({.error = error.what()});
  }
  return smooth;
}

Status tune(const Arguments& arguments, const Settings& settings) {
  const TuneJob job = read_tune_job(arguments, settings);
  Report report(job);
  if (job.membership && job.membership->rank != 0) {
    return tune_world(job, job.membership->world, report) ? Status::done : Status::failed;
  }
  print_note("Tuning on " + job.device->info().name);
  if (!job.membership) compile_kernels(job);
  for (const int world : job.worlds) tune_world(job, world, report);
  return report.finish(arguments.json());
}

}  // namespace

Command tune_command() {
  return {"tune", "Time algorithms and launch shapes on this host's GPUs, and record the fastest",
          tune_options(), tune};
}

}  // namespace jitccl::cli
