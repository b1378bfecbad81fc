#include "runtime/ops/self_tuning.hpp"

#include <fmt/core.h>

#include "runtime/base/log.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/tuning/agreement.hpp"
#include "runtime/tuning/kept.hpp"

namespace jitccl {
namespace {

constexpr std::array kSizes{8 * kKiB,   32 * kKiB, 64 * kKiB, 128 * kKiB, 256 * kKiB,
                            512 * kKiB, 1 * kMiB,  2 * kMiB,  4 * kMiB,   16 * kMiB};
/// The last search and the freeing of memory have the rest of 2 s.
constexpr std::chrono::milliseconds kBudget{1600};

/// Searches each size in two registered buffers. Other kinds of buffers only make some algorithms
/// slower, so they need a search of their own only if the winner is one of those.
std::vector<tuning::Finding> search(const Operation& op, Topology topology,
                                    const std::vector<Algorithm>& missing,
                                    BudgetedStopwatch& stopwatch) {
  const int usual_blocks = op.rules(topology).rules.back().max_blocks;
  topology.max_blocks = std::min(topology.max_blocks, std::max(usual_blocks, kLargestUsualGrid));
  std::map<BufferKind, tuning::Search> searches;
  std::map<BufferKind, std::vector<tuning::Finding>> findings;
  for (const BufferKind kind : kBufferKinds) {
    searches.try_emplace(kind, op, topology, kind, tuning::Space{}, stopwatch, missing);
  }
  for (std::size_t index = 0; index < kSizes.size(); ++index) {
    const auto fastest = [&](BufferKind kind) -> std::optional<Choice> {
      if (!stopwatch.begin(kind, kSizes.at(index), 2 * (kSizes.size() - index))) return {};
      const tuning::Verdict verdict = searches.at(kind).at(kSizes.at(index));
      return verdict.winner.value_or(verdict.built_in).choice;
    };
    const std::optional<Choice> best = fastest(BufferKind::registered);
    if (!best) break;
    const AlgorithmRow& method = op.method(best->algorithm);
    const auto note = [&](BufferKind kind, const std::optional<Choice>& choice) {
      findings[kind].push_back({kind, index == 0 ? 0 : kSizes.at(index - 1) + 1,
                                index + 1 == kSizes.size() ? kAnySize : kSizes.at(index), choice});
    };
    note(BufferKind::registered, best);
    note(BufferKind::registered_in_place, method.input == Path::direct_unless_in_place
                                              ? fastest(BufferKind::registered_in_place)
                                              : best);
    note(BufferKind::plain, method.can_be_direct() ? fastest(BufferKind::plain) : best);
  }
  std::vector<tuning::Finding> all;
  for (const auto& [kind, of_kind] : findings)
    all.insert(all.end(), of_kind.begin(), of_kind.end());
  return all;
}

/// Collective: whether no rank has a graph, whose replay could run into the timed calls.
bool has_no_graphs(Engine& engine) {
  const auto own = [&] {
    return bootstrap::encode(engine.sequencer.launched_blocks().has_value());
  };
  return std::ranges::all_of(engine.group.gather("tune", own), bootstrap::decode<bool>);
}

std::vector<tuning::Finding> measure(Engine& engine, Specialization kernel,
                                     const MakeStopwatch& make_stopwatch) {
  const Operation& op = operation(kernel.op);
  std::vector<Algorithm> missing;
  for (const AlgorithmRow& method : op.algorithms) {
    kernel.algorithm = method.algorithm;
    if (engine.kernels.get_if_available(kernel) == nullptr) missing.push_back(method.algorithm);
  }
  // The built-in rules' kernels are there, unless the call that was prepared has an epilogue.
  for (const Algorithm usual : reachable_algorithms(op, engine.topology)) {
    if (std::ranges::count(missing, usual) != 0) return {};
    kernel.algorithm = usual;
  }
  try {
    const std::unique_ptr<BudgetedStopwatch> stopwatch =
        make_stopwatch ? make_stopwatch(kernel)
                       : std::make_unique<TrialStopwatch>(engine, kernel, kSizes.back(), kBudget);
    return search(op, engine.topology, missing, *stopwatch);
  } catch (const Error& error) {
    engine.group.check();
    log(LogLevel::warning, fmt::format("{} keeps its built-in rules, as it cannot be timed: {}",
                                       op.name, error.what()));
    return {};
  }
}

void find_rules(Engine& engine, const Specialization& kernel, const MakeStopwatch& make_stopwatch) {
  const Operation& op = operation(kernel.op);
  const tuning::KeptRules kept(engine.settings.jit.cache, build_of(engine.settings),
                               engine.device->info().name, engine.topology);
  std::vector<TunedRule> rules =
      tuning::agree_on_first(engine.group, op, [&] { return kept.load(op); });
  if (rules.empty() && has_no_graphs(engine)) {
    const std::vector<tuning::Finding> findings = measure(engine, kernel, make_stopwatch);
    rules = kept.rules_of(op, findings);
    if (!rules.empty() && engine.group.rank() == 0) kept.store(op, findings);
  }
  engine.topology.tuned_rules[&op] = std::move(rules);
}

}  // namespace

void tune_if_due(Engine& engine, Op op, DType dtype, const ReduceOptions& options,
                 const MakeStopwatch& make_stopwatch) {
  if (!engine.topology.tunes_itself || implementation_of(op).trial == nullptr ||
      options.algorithm != Algorithm::automatic) {
    return;
  }
  Specialization kernel{op, {}, dtype, options.reduce, engine.topology.world};
  if (!engine.topology.tuned_rules.contains(&operation(op)))
    find_rules(engine, kernel, make_stopwatch);
  kernel.code = custom::Access::code(options.epilogue);
  for (const Algorithm algorithm : reachable_algorithms(operation(op), engine.topology)) {
    kernel.algorithm = algorithm;
    engine.kernels.get_if_available(kernel);
  }
}

}  // namespace jitccl
