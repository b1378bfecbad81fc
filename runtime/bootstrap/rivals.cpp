#include "runtime/bootstrap/rivals.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "cache/key.hpp"

namespace jitccl::bootstrap {
namespace {

std::string waiting_label(const Variables& job) {
  std::string text;
  for (const auto& [name, value] : job) text += fmt::format("{}={}\n", name, value);
  return cache::digest({text}).hex();
}

struct Process {
  Process(pid_t number, const Variables& job)
      : line(lineage(number)), program(program_of(number)), label(label_of(number)) {
    const Variables initial = initial_variables(number);
    for (const auto& variable : job) variables[variable.first] = value_of(initial, variable.first);
    rank = value_of(initial, "RANK");
    if (label.empty()) label = waiting_label(job);
  }

  [[nodiscard]] pid_t pid() const { return line.front(); }
  [[nodiscard]] pid_t parent() const { return line.size() > 1 ? line[1] : 0; }

  [[nodiscard]] bool resembles(const Process& other) const {
    return program == other.program && variables == other.variables && label == other.label &&
           rank.empty() == other.rank.empty();
  }

  /// Wrappers and data loaders have their rank's variables, but are no ranks.
  [[nodiscard]] bool serves(const Process& other) const {
    return rank == other.rank && (std::ranges::count(line, other.pid()) != 0 ||
                                  std::ranges::count(other.line, pid()) != 0);
  }

  std::vector<pid_t> line;
  std::string program;
  std::string label;
  Variables variables;  ///< The job's, with the values that the process was started with.
  std::string rank;
};

/// Whether one process, which may be among them, started all the rest.
bool is_one_family(const std::vector<Process>& ranks) {
  const auto is_head = [&](pid_t head) {
    return std::ranges::all_of(
        ranks, [&](const Process& rank) { return rank.pid() == head || rank.parent() == head; });
  };
  return is_head(ranks.front().pid()) || is_head(ranks.front().parent());
}

}  // namespace

std::optional<pid_t> find_rival(const Variables& job, std::span<const pid_t> ranks) {
  const std::vector<pid_t> all = neighbours();
  std::vector<Process> present;
  bool set_inside = false;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    // Nothing can be learnt of a rank in another container.
    if (std::ranges::count(all, ranks[rank]) == 0) continue;
    const Process& process = present.emplace_back(ranks[rank], job);
    set_inside |= process.variables != job || process.rank != std::to_string(rank);
  }
  if (present.empty()) return {};

  const std::string& label = present.front().label;
  const bool have_met = std::ranges::count(present, label, &Process::label) == std::ssize(ranks) &&
                        label != waiting_label(job);
  // Ranks that set their own variables, as under mp.spawn, look like any worker of any pool.
  if (have_met || (set_inside && is_one_family(present))) return {};

  for (const pid_t number : all) {
    if (std::ranges::count(present, program_of(number), &Process::program) == 0) continue;
    const Process other(number, job);
    if (std::ranges::any_of(present, [&](const Process& rank) { return other.resembles(rank); }) &&
        std::ranges::none_of(present, [&](const Process& rank) { return other.serves(rank); })) {
      return number;
    }
  }
  return {};
}

void label_as_waiting(const Variables& job) {
  const std::string label = waiting_label(job);
  if (!label_of(::getpid()).starts_with(label)) set_label(label);
}

void label_as_met(const Variables& job, std::string_view token) {
  set_label(fmt::format("{}-{}", waiting_label(job), token));
}

}  // namespace jitccl::bootstrap
