#include "tools/cli/selection.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "jit/text.hpp"
#include "runtime/base/dtypes.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/dispatch/registry.hpp"
#include "templates/abi.cuh"
#include "tools/cli/gemm_selection.hpp"

namespace jitccl::cli {
namespace {

template <class Range, class Value>
bool contains(const Range& range, const Value& value) {
  return std::ranges::find(range, value) != std::ranges::end(range);
}

template <class Value>
bool allows(const std::vector<Value>& chosen, const Value& value) {
  return chosen.empty() || contains(chosen, value);
}

std::string_view name(const Operation* op) { return op->name; }
std::string name(int number) { return std::to_string(number); }

template <class Range>
std::string names_of(const Range& values) {
  std::vector<std::string> names;
  for (const auto& value : values) {
    if (!contains(names, name(value))) names.emplace_back(name(value));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

template <class Value, class Parser>
std::vector<Value> read_among(const Arguments& arguments, std::string_view option, Parser parse,
                              const std::vector<Value>& valid) {
  return arguments.list(option, [&](std::string_view word) {
    const Value value = parse(word);
    if (contains(valid, value)) return value;
    usage_error(fmt::format("no selected operation has {}; valid values: {}", text::quote(word),
                            valid.empty() ? "none" : names_of(valid)));
  });
}

/// An operation that lacks a parameter has one kernel for all its values.
template <class Value>
std::vector<Value> chosen_of(std::span<const Value> offered, const std::vector<Value>& chosen,
                             Value placeholder) {
  if (offered.empty()) return {placeholder};
  std::vector<Value> values;
  std::ranges::copy_if(offered, std::back_inserter(values),
                       [&](Value value) { return allows(chosen, value); });
  return values;
}

bool leaves_algorithm_open(const Selection& selection) {
  return allows(selection.algorithms, Algorithm::automatic);
}

std::vector<Algorithm> algorithms_for(const Selection& selection, const Operation& op,
                                      jit::Family family, int world) {
  std::vector<Algorithm> wanted = selection.algorithms;
  if (leaves_algorithm_open(selection)) {
    for (const Topology& topology : topologies_of(selection, family, world)) {
      std::ranges::copy(reachable_algorithms(op, topology), std::back_inserter(wanted));
    }
  }
  std::vector<Algorithm> algorithms;
  std::vector<int> covered;
  const auto take = [&](const AlgorithmRow& method) {
    algorithms.push_back(method.algorithm);
    covered.push_back(method.stages);
  };
  for (const AlgorithmRow& method : op.algorithms) {
    if (contains(wanted, method.algorithm) && allows(selection.stages, method.stages)) take(method);
  }
  if (!leaves_algorithm_open(selection)) return algorithms;
  // A stage count that the dispatcher never picks stands for its first method.
  for (const AlgorithmRow& method : op.algorithms) {
    if (contains(selection.stages, method.stages) && !contains(covered, method.stages))
      take(method);
  }
  return algorithms;
}

std::vector<WarmItem> expand_collective(const Selection& selection, const jit::Target& target,
                                        const Operation& op, int world,
                                        std::optional<Error>& /*refusal*/) {
  const Specialization usual;
  const custom::CodeRef code = code_for(selection, op);
  const auto dtypes = or_else(selection.dtypes, {kUsualDTypes.begin(), kUsualDTypes.end()});
  const auto reductions =
      or_else(selection.reductions, {kUsualReductions.begin(), kUsualReductions.end()});
  std::vector<WarmItem> all;
  for (const Algorithm algorithm : algorithms_for(selection, op, target.family, world)) {
    for (const DType dtype : chosen_of(op.dtypes, dtypes, usual.dtype)) {
      if (code && !takes_epilogue(op, dtype)) continue;
      for (const ReduceOp reduce : chosen_of(op.reductions, reductions, usual.reduce)) {
        if (!is_defined(reduce, dtype) || (code && reduce == ReduceOp::premul_sum)) continue;
        all.push_back({target, {op.id, algorithm, dtype, reduce, world, {}, code}});
      }
    }
  }
  return all;
}

bool admits_stages(const Selection& selection, const Specialization& kernel) {
  return allows(selection.stages, operation(kernel.op).method(kernel.algorithm).stages);
}

bool admits_form(const Selection& selection, const Specialization& kernel) {
  const GemmForm& form = kernel.gemm;
  return allows(selection.layouts, form.layout) && allows(selection.output_dtypes, form.output) &&
         std::ranges::any_of(tilings_of(selection), [&](const Tiling& wanted) {
           return gemm::matches(form.tiling, wanted);
         });
}

void add_rounds(const Operation& op, std::vector<int>& stages) {
  for (const AlgorithmRow& method : op.algorithms) stages.push_back(method.stages);
}

void add_depths(const Operation& /*op*/, std::vector<int>& stages) {
  for (int depth = gemm::kMinStages; depth <= gemm::kMaxStages; ++depth) stages.push_back(depth);
}

/// What the selectors mean for one kind of operation.
struct Selectors {
  void (*add_stages)(const Operation& op, std::vector<int>& stages);
  decltype(&expand_gemm) expand;
  bool (*admits)(const Selection& selection, const Specialization& kernel);
};
constexpr ByKind<Selectors> kSelectors{Selectors{add_rounds, expand_collective, admits_stages},
                                       Selectors{add_depths, expand_gemm, admits_form}};

/// Every value that some of the selected operations has.
Selection offered_by(const std::vector<const Operation*>& ops) {
  Selection all{.algorithms = {Algorithm::automatic}};
  for (const Operation* op : operations()) {
    if (!allows(ops, op)) continue;
    all.dtypes.insert(all.dtypes.end(), op->dtypes.begin(), op->dtypes.end());
    all.reductions.insert(all.reductions.end(), op->reductions.begin(), op->reductions.end());
    for (const AlgorithmRow& method : op->algorithms) {
      all.algorithms.push_back(method.algorithm);
    }
    kSelectors[op->kind()].add_stages(*op, all.stages);
  }
  std::ranges::sort(all.stages);
  return all;
}

std::vector<jit::Target> targets_of(const Selection& selection) {
  std::vector<jit::Target> targets = selection.targets;
  if (!targets.empty()) return targets;
  for (const jit::Family family : jit::kFamilies)
    targets.push_back(jit::parse_target(name(family)));
  return targets;
}

std::vector<int> worlds_of(const Selection& selection) {
  if (!selection.worlds.empty()) return selection.worlds;
  std::vector<int> worlds(kMaxRanks);
  std::iota(worlds.begin(), worlds.end(), 1);
  return worlds;
}

}  // namespace

std::vector<Option> selector_options(Option::Kind kind) {
  const Selection all = offered_by({});
  std::vector<Option> options{
      {"--arch", fmt::format("Target: {}, or a GPU's own, such as sm86", names_of(jit::kFamilies)),
       kind},
      {"--op", "Operation: " + names_of(operations()), kind},
      {"--dtype", "Element type: " + names_of(all.dtypes), kind},
      {"--reduce", "Reduction: " + names_of(all.reductions), kind},
      {"--world", fmt::format("Number of ranks: 1 to {}", kMaxRanks), kind},
      {"--stages",
       fmt::format("Stage count: 1 or 2; of a GEMM's pipeline, {} to {}", gemm::kMinStages,
                   gemm::kMaxStages),
       kind},
      {"--algo", "Algorithm: " + names_of(all.algorithms), kind},
  };
  add_gemm_options(options, kind);
  return options;
}

Selection read_selection(const Arguments& arguments, const Operation* default_op) {
  Selection selection;
  selection.targets = arguments.list("--arch", jit::parse_target);
  selection.ops =
      arguments.list("--op", [](std::string_view word) { return &parse_operation(word); });
  if (selection.ops.empty() && default_op != nullptr) selection.ops = {default_op};
  selection.worlds = arguments.integers("--world", 1, kMaxRanks);

  const Selection valid = offered_by(selection.ops);
  const auto parse_stages = [&](std::string_view word) {
    return static_cast<int>(
        text::parse_integer(word, "--stages", valid.stages.front(), valid.stages.back()));
  };
  selection.dtypes = read_among(arguments, "--dtype", parse_dtype, valid.dtypes);
  selection.reductions = read_among(arguments, "--reduce", parse_reduce, valid.reductions);
  selection.stages = read_among(arguments, "--stages", parse_stages, valid.stages);
  selection.algorithms = read_among(arguments, "--algo", parse_algorithm, valid.algorithms);
  read_gemm_selection(arguments, selection);
  return selection;
}

Extents parse_shape(std::string_view text) {
  Extents shape =
      text::parse_extents(text, "a dimension of a shape such as 128x8192", 0, kMaxElements);
  std::size_t room = kMaxElements;
  for (const std::size_t extent : shape) {
    if (extent > room)
      usage_error(fmt::format("{} has more than 2^36 elements", text::quote(text)));
    room /= std::max<std::size_t>(extent, 1);
  }
  return shape;
}

std::size_t bytes_of(const Extents& shape, DType dtype) {
  return std::accumulate(shape.begin(), shape.end(), size_of(dtype), std::multiplies());
}

custom::CodeRef code_for(const Selection& selection, const Operation& op) {
  if (!selection.activation) return selection.code;
  return custom::Access::code(op.dispatcher->activation(*selection.activation));
}

std::vector<Topology> topologies_of(const Selection& selection, jit::Family family, int world) {
  std::vector<Topology> all{{family, world, Placement::separate},
                            {family, world, Placement::shared},
                            {.family = family, .world = world, .link = LinkKind::host_bridge}};
  for (const auto& [machine, rules, line] : selection.profiles) {
    if (machine.family != family || machine.world != world) continue;
    all.push_back(
        {.family = family, .world = world, .placement = machine.placement, .tuned_rules = rules});
  }
  return all;
}

std::vector<WarmItem> expand(const Selection& selection) {
  std::vector<WarmItem> items;
  std::optional<Error> refusal;
  for (const jit::Target& target : targets_of(selection)) {
    for (const Operation* op : operations()) {
      if (!allows(selection.ops, op)) continue;
      for (const int world : worlds_of(selection)) {
        std::ranges::move(kSelectors[op->kind()].expand(selection, target, *op, world, refusal),
                          std::back_inserter(items));
      }
    }
  }
  if (items.empty() && refusal) throw Error(*refusal);
  return items;
}

std::vector<WarmItem> expand_users_kernel(const Selection& selection) {
  std::vector<WarmItem> items;
  for (const jit::Target& target : targets_of(selection)) {
    for (const int world : worlds_of(selection)) {
      for (const DType dtype : chosen_of<DType>(kUsualDTypes, selection.dtypes, {})) {
        items.push_back(
            {target,
             canonical(
                 {.op = Op::custom, .dtype = dtype, .world = world, .code = selection.code})});
      }
    }
  }
  return items;
}

bool admits(const Selection& selection, const WarmItem& item) {
  const Specialization& kernel = item.specialization;
  if (kernel.op == Op::custom) {
    return allows(selection.targets, item.target) && selection.ops.empty() &&
           allows(selection.worlds, kernel.world) &&
           (!kernel.code->has_dtype() || allows(selection.dtypes, kernel.dtype));
  }
  const Operation& op = operation(kernel.op);
  return allows(selection.targets, item.target) && allows(selection.ops, &op) &&
         (op.id == Op::gemm || allows(selection.worlds, kernel.world)) &&
         (op.dtypes.empty() || allows(selection.dtypes, kernel.dtype)) &&
         (op.reductions.empty() || allows(selection.reductions, kernel.reduce)) &&
         kSelectors[op.kind()].admits(selection, kernel) &&
         (leaves_algorithm_open(selection) || contains(selection.algorithms, kernel.algorithm));
}

}  // namespace jitccl::cli
