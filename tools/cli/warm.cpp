#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "tools/cli/local_jit.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/progress.hpp"
#include "tools/cli/selection.hpp"
#include "tools/cli/tuned.hpp"
#include "tools/cli/users_code.hpp"

namespace jitccl::cli {
namespace {

constexpr int kMostJobs = 1024;

enum class Outcome { pending, compiled, cached, failed };

struct Task {
  jit::KernelSpec spec;
  Outcome outcome = Outcome::pending;
  std::string error;
};

std::vector<WarmItem> read_list(std::string_view file) {
  return read_warm_list(file == "-" ? "/dev/stdin" : file);
}

std::vector<WarmItem> selected_items(const Arguments& arguments, const Settings& settings) {
  Selection selection = read_selection(arguments);
  selection.profiles = read_tuning(arguments, settings).profiles;
  if (const auto code = read_users_code(arguments)) return expand(selection, code);
  if (!arguments.has("--from")) return expand(selection);
  std::vector<WarmItem> items;
  for (const auto& list : arguments.list("--from", read_list)) {
    std::ranges::copy_if(list, std::back_inserter(items),
                         [&](const WarmItem& item) { return admits(selection, item); });
  }
  return items;
}

/// Compares kernels by name, as several specialisations may share one.
std::vector<Task> distinct_tasks(const std::vector<WarmItem>& items) {
  std::vector<Task> tasks;
  std::set<std::string> seen;
  for (const auto& [target, specialization] : items) {
    jit::KernelSpec spec = kernel_spec(target, specialization);
    if (seen.insert(target.name() + ' ' + spec.name).second) tasks.push_back({std::move(spec)});
  }
  return tasks;
}

/// Records outcomes from any thread, and reports each distinct error once.
class Tally {
 public:
  explicit Tally(std::vector<Task>& tasks) : tasks_(tasks), progress_(tasks.size()) {}

  void record(Task& task, Outcome outcome, const std::string& error = "") {
    const std::scoped_lock lock(mutex_);
    const bool first_outcome = task.outcome == Outcome::pending;
    task.outcome = outcome;
    task.error = error;
    if (outcome == Outcome::failed && errors_.insert(error).second) {
      print_note(
          fmt::format("jitccl: {} for {}: {}", task.spec.name, task.spec.target.name(), error));
    }
    if (first_outcome) progress_.step(summary());
  }

  [[nodiscard]] std::ptrdiff_t count(Outcome outcome) const {
    return std::ranges::count(tasks_, outcome, &Task::outcome);
  }

  [[nodiscard]] std::string summary() const {
    return fmt::format("{} compiled, {} cached, {} failed", count(Outcome::compiled),
                       count(Outcome::cached), count(Outcome::failed));
  }

 private:
  std::vector<Task>& tasks_;
  Progress progress_;
  std::set<std::string> errors_;
  std::mutex mutex_;
};

void compile_all(std::vector<Task>& tasks, jit::Jit& jit, std::size_t jobs, Tally& tally) {
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t index = next++; index < tasks.size(); index = next++) {
      Task& task = tasks[index];
      try {
        tally.record(task, jit.get(task.spec).compiled ? Outcome::compiled : Outcome::cached);
      } catch (const std::exception& error) {
        tally.record(task, Outcome::failed, error.what());
      }
    }
  };
  std::vector<std::jthread> workers;
  while (workers.size() < std::min(jobs, tasks.size())) workers.emplace_back(work);
}

bool finds(jit::Jit& reader, const jit::KernelSpec& spec) {
  try {
    reader.get(spec);
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Looks each kernel up as a later run would. It may never have been stored, or later ones may have
/// pushed it out.
void confirm_stored(std::vector<Task>& tasks, jit::Config config, bool stored_any, Tally& tally) {
  const std::string lost =
      config.cache.directory
          ? fmt::format(
                "not kept in {}. The folder must be writable (JITCCL_CACHE_DIR), with room for all "
                "the kernels (JITCCL_CACHE_MAX_SIZE)",
                config.cache.directory->string())
          : "there is no cache to keep it in; set JITCCL_CACHE_DIR";
  config.may_compile = false;
  config.cache.warn = [](const std::string&) {};  // It has all been said once.
  jit::Jit reader(std::move(config));
  for (Task& task : tasks) {
    // The look-up alone would be content with another compiler's build in a read-only cache.
    const bool unstored = task.outcome == Outcome::compiled && !stored_any;
    if (task.outcome != Outcome::failed && (unstored || !finds(reader, task.spec))) {
      tally.record(task, Outcome::failed, lost);
    }
  }
}

Json failures_of(const std::vector<Task>& tasks) {
  Json failures = Json::array();
  for (const auto& [spec, outcome, error] : tasks) {
    if (outcome != Outcome::failed) continue;
    failures.push_back({{"kernel", spec.name}, {"arch", spec.target.name()}, {"error", error}});
  }
  return failures;
}

Status warm(const Arguments& arguments, const Settings& settings) {
  const int cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  const int jobs = arguments.integer("--jobs", 1, kMostJobs).value_or(cores);
  std::vector<Task> tasks = distinct_tasks(selected_items(arguments, settings));
  if (tasks.empty()) {
    usage_error(arguments.has("--from")
                    ? "--from: the list has no kernel, or none that matches the selectors"
                    : "no kernel matches all the selectors; leave out --stages or --algo");
  }

  if (arguments.has("--trace")) {
    for (Task& task : tasks) task.spec = jit::traced(task.spec);
  }

  print_note("Warming " + count_of(tasks.size(), "kernel"));
  Tally tally(tasks);
  std::vector<jit::Target> targets;
  for (const Task& task : tasks) {
    if (std::ranges::count(targets, task.spec.target) == 0) targets.push_back(task.spec.target);
  }
  jit::Config config = local_jit_config(settings, targets);
  config.may_compile = true;  // This is the command that JITCCL_NO_COMPILE tells people to run.
  jit::Jit jit(config);
  compile_all(tasks, jit, static_cast<std::size_t>(jobs), tally);
  confirm_stored(tasks, config, jit.store().counters().stores > 0, tally);

  if (arguments.json()) {
    print_json({{"compiled", tally.count(Outcome::compiled)},
                {"cached", tally.count(Outcome::cached)},
                {"failed", tally.count(Outcome::failed)},
                {"failures", failures_of(tasks)}});
  } else {
    print(tally.summary() + '\n');
  }
  return tally.count(Outcome::failed) == 0 ? Status::done : Status::failed;
}

}  // namespace

Command warm_command() {
  std::vector<Option> options = selector_options(Option::Kind::list);
  options.push_back({"--from", "A list that JITCCL_RECORD wrote, or -; selectors then narrow it",
                     Option::Kind::repeated});
  options.push_back(tuning_file_option());
  options.push_back({"--jobs", "Compiles at a time (default: one a core)"});
  options.push_back({"--trace", "The forms that keep a timeline", Option::Kind::flag});
  add_code_options(options);
  return {"warm",
          "Compile kernels into the cache, with no GPU; an omitted selector means all its values",
          options, warm};
}

}  // namespace jitccl::cli
