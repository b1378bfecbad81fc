// The dispatcher of the collectives: the first rule that admits a call plans it, and the
// operation's signature says how its template is instantiated.

#include "runtime/dispatch/plan.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "jit/text.hpp"
#include "runtime/base/dtypes.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/custom/epilogue.hpp"
#include "templates/abi.cuh"

namespace jitccl {
namespace {

RuleTable built_in(const Operation& op, const Topology& topology) { return op.rules(topology); }

bool admits(const Rule& rule, const Topology& topology, const Request& request) {
  return (request.algorithm == Algorithm::automatic || request.algorithm == rule.algorithm) &&
         topology.world <= rule.max_world && request.bytes <= rule.max_bytes &&
         request.buffer_kind >= rule.needs;
}

/// The row and its line. An algorithm that is asked for outside its rows takes the launch shape of
/// the largest messages.
std::pair<const Rule&, int> find_rule(const Operation& op, const Topology& topology,
                                      const Request& request) {
  for (const TunedRule& rule : tuned_rules(op, topology)) {
    if (!request.skips_tuned_rules && admits(rule, topology, request) &&
        request.bytes >= rule.min_bytes && (rule.buffer_kinds & bit_of(request.buffer_kind)) != 0) {
      return {rule, rule.line};
    }
  }
  const std::span<const Rule> rules = built_in(op, topology).rules;
  for (const Rule& rule : rules) {
    if (admits(rule, topology, request)) return {rule, 0};
  }
  return {rules.back(), 0};
}

Plan plan_by_rules(const Operation& op, const Topology& topology, const Request& request) {
  const auto [rule, line] = find_rule(op, topology, request);
  const AlgorithmRow& method =
      op.method(request.algorithm == Algorithm::automatic ? rule.algorithm : request.algorithm);
  std::size_t packs = request.bytes / kPackBytes;
  if (method.work == Work::slice || method.work == Work::slice_of_a_peer)
    packs /= method.owners(topology.world);
  if (method.work == Work::copy_per_rank) packs *= topology.world;
  // There is a thread for each pack and a spare one, so that a last wave with no data does the
  // handshake at no cost.
  const std::size_t wanted = packs / rule.threads + 1;
  const int allowed = std::min({rule.max_blocks, topology.max_blocks, method.max_blocks});
  return {&method, rule.threads, static_cast<int>(std::min<std::size_t>(wanted, allowed)), &rule,
          line};
}

std::string explain_by_rules(const Operation& op, const Topology& topology,
                             const Request& request) {
  const Plan chosen = plan_by_rules(op, topology, request);
  if (request.algorithm != Algorithm::automatic) {
    return fmt::format("{} was asked for", name(request.algorithm));
  }
  const std::string call = fmt::format("{} on {} rank{}", text::format_size(request.bytes),
                                       topology.world, topology.world == 1 ? "" : "s");
  if (chosen.line != 0) {
    return fmt::format(
        "the first rule that admits {} is {}; it comes from the tuning file {}, line {}", call,
        name(chosen.rule->algorithm), topology.tuning_file, chosen.line);
  }
  constexpr std::array kNeeds{"", " in registered buffers", " in two registered buffers"};
  const Rule& rule = *chosen.rule;
  const std::string sizes =
      rule.max_bytes == kAnySize ? "any size" : "up to " + text::format_size(rule.max_bytes);
  return fmt::format(
      "the first rule that admits {} is {} for up to {} ranks and {}{}; it comes from {}", call,
      name(rule.algorithm), rule.max_world, sizes, kNeeds[static_cast<int>(rule.needs)],
      built_in(op, topology).origin);
}

/// The templates' name for a reduction: "BitAnd" for "bit_and".
std::string type_of(ReduceOp reduce) {
  std::string type;
  char previous = '_';
  for (const char letter : name(reduce)) {
    if (letter != '_') type += previous == '_' ? static_cast<char>(std::toupper(letter)) : letter;
    previous = letter;
  }
  return type;
}

Specialization canonical_by_signature(Specialization specialization) {
  const Specialization usual;
  const Operation& op = operation(specialization.op);
  if (!op.signature.has_dtype) specialization.dtype = usual.dtype;
  if (op.reductions.empty()) specialization.reduce = usual.reduce;
  if (!op.signature.has_world) specialization.world = 2;
  return specialization;
}

void validate_epilogue(const Specialization& kernel) {
  const Operation& op = operation(kernel.op);
  if (!kernel.code) return;
  if (kernel.reduce == ReduceOp::premul_sum) {
    kernel.code->refuse("cannot follow premul_sum. Take the sum, and multiply in the epilogue");
  }
  if (takes_epilogue(op, kernel.dtype)) return;
  kernel.code->refuse(
      fmt::format("cannot follow {} of {}. Epilogues are for GEMMs, and for all_reduce and "
                  "reduce_scatter of f32, f16 and bf16",
                  op.name, name(kernel.dtype)));
}

jit::KernelSpec spec_by_signature(const jit::Target& target, const Specialization& specialization) {
  const auto& [id, algorithm, dtype, reduce, world, form, code] = specialization;
  const Operation& op = operation(id);
  const AlgorithmRow& method = op.method(algorithm);
  const Signature& signature = op.signature;
  jit::KernelSpec spec{
      .target = target,
      .op = std::string(op.name),
      .title = fmt::format("{}, {} ({}-stage)", op.name, name(algorithm), method.stages),
      .name = fmt::format("{}_{}", op.name, name(algorithm)),
      .header = fmt::format("collectives/{}.cuh", method.function),
      .function = fmt::format("jitccl::{}", method.function),
      .args_type = fmt::format("jitccl::{}", signature.args_type),
      .max_threads = kMaxThreads,
      // Half a multiprocessor a block leaves room for a second communicator, or the next call.
      .min_blocks = 2,
  };
  const auto add = [&](std::string_view title, std::string_view suffix,
                       const std::string& argument) {
    spec.title += title;
    spec.name += suffix;
    spec.template_arguments.push_back(argument);
  };
  if (!signature.pattern.empty()) add("", "", fmt::format("jitccl::{}", signature.pattern));
  if (signature.has_dtype) {
    add(fmt::format(": {}", name(dtype)), fmt::format("_{}", name(dtype)),
        fmt::format("jitccl::{}", name(dtype)));
  }
  if (signature.has_reduction) {
    const std::string reduction = "jitccl::" + type_of(reduce);
    add(fmt::format(" {}", name(reduce)), fmt::format("_{}", name(reduce)),
        code ? fmt::format("jitccl::custom::Then<{}, {}>", reduction, custom::kEpilogueType)
             : reduction);
  }
  if (signature.has_world) {
    add(fmt::format(", {} rank{}", world, world == 1 ? "" : "s"), fmt::format("_w{}", world),
        fmt::format("/*World=*/{}", world));
  }
  if (method.has_short_form) {
    spec.companion = {
        spec.name + "_short", spec.header,
        fmt::format("{}_short<{}>", spec.function, fmt::join(spec.template_arguments, ", ")),
        spec.args_type};
  }
  const bool applies_tensors = code && code->takes_tensors();
  if (signature.has_helpers || (signature.finishes_for_peers && world > 1 && applies_tensors)) {
    custom::add_comparison(spec);
  }
  if (reduce == ReduceOp::premul_sum && signature.has_reduction)
    spec.args_type = "jitccl::PremulArgs";
  if (code) {
    spec.args_type = "jitccl::EpilogueArgs";
    custom::add_epilogue(spec, *code, dtype);
  }
  return spec;
}

std::vector<Choice> each_algorithm(const Operation& op, const Topology& /*topology*/,
                                   bool /*fp8*/) {
  std::vector<Choice> choices;
  for (const AlgorithmRow& method : op.algorithms) choices.push_back({method.algorithm});
  return choices;
}

}  // namespace

const Dispatcher kByRules{Kind::collective,
                          plan_by_rules,
                          explain_by_rules,
                          each_algorithm,
                          canonical_by_signature,
                          validate_epilogue,
                          spec_by_signature,
                          [](const Specialization& kernel) {
                            return warm_selectors(kernel) + custom::epilogue_options(kernel);
                          },
                          custom::activation_with_bias};

bool takes_epilogue(const Operation& op, DType dtype) {
  return op.signature.has_reduction && std::ranges::count(kFloatDTypes, dtype) != 0;
}

bool gains_from_sharing(const Operation& op, const Topology& topology, Request request) {
  return std::ranges::any_of(std::span(kBufferKinds).subspan(1), [&](BufferKind buffer_kind) {
    request.buffer_kind = buffer_kind;
    return plan(op, topology, request).method->can_be_direct();
  });
}

std::span<const TunedRule> tuned_rules(const Operation& op, const Topology& topology) {
  const auto found = topology.tuned_rules.find(&op);
  if (found == topology.tuned_rules.end()) return {};
  return found->second;
}

std::vector<Algorithm> reachable_algorithms(const Operation& op, const Topology& topology) {
  // The choice can change only after these sizes.
  std::vector<std::size_t> ends;
  for (const Rule& rule : built_in(op, topology).rules) ends.push_back(rule.max_bytes);
  for (const TunedRule& rule : tuned_rules(op, topology)) {
    ends.push_back(rule.max_bytes);
    if (rule.min_bytes != 0) ends.push_back(rule.min_bytes - 1);
  }
  std::vector<Algorithm> found;
  for (const std::size_t bytes : ends) {
    for (const BufferKind buffer_kind : kBufferKinds) {
      const AlgorithmRow& picked = *plan(op, topology, {bytes, buffer_kind}).method;
      for (const Algorithm algorithm : {picked.algorithm, picked.stand_in}) {
        if (std::ranges::find(found, algorithm) == found.end()) found.push_back(algorithm);
      }
    }
  }
  return found;
}

}  // namespace jitccl
