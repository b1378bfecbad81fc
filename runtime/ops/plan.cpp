#include "runtime/ops/plan.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "jit/text.hpp"
#include "runtime/ops/names.hpp"
#include "templates/abi.cuh"

namespace jitccl {
namespace {

RuleTable table_for(const Operation& op, const Topology& topology) {
  if (!topology.own_rules.rules.empty()) return topology.own_rules;
  return op.rules(topology.family, topology.placement);
}

bool admits(const Rule& rule, const Topology& topology, const Request& request) {
  return topology.world <= rule.max_world && request.bytes <= rule.max_bytes &&
         request.reach >= rule.needs;
}

/// An algorithm that is asked for outside its rows takes the launch shape of the largest messages.
const Rule& find_rule(std::span<const Rule> rules, const Topology& topology,
                      const Request& request) {
  for (const Rule& rule : rules) {
    const bool wanted =
        request.algorithm == Algorithm::automatic || request.algorithm == rule.algorithm;
    if (wanted && admits(rule, topology, request)) return rule;
  }
  return rules.back();
}

}  // namespace

Plan plan(const Operation& op, const Topology& topology, const Request& request) {
  const Rule& rule = find_rule(table_for(op, topology).rules, topology, request);
  const Method& method =
      op.method(request.algorithm == Algorithm::automatic ? rule.algorithm : request.algorithm);
  std::size_t packs = request.bytes / kPackBytes;
  if (method.work == Work::slice) packs /= topology.world;
  if (method.work == Work::copy_per_rank) packs *= topology.world;
  // A thread a pack, and a spare one: a last wave with no data greets the peers at no cost.
  const std::size_t wanted = packs / rule.threads + 1;
  const int allowed = std::min(rule.max_blocks, topology.max_blocks);
  return {&method, rule.threads, static_cast<int>(std::min<std::size_t>(wanted, allowed)), &rule};
}

std::string explain(const Operation& op, const Topology& topology, const Request& request) {
  const Plan chosen = plan(op, topology, request);
  if (request.algorithm != Algorithm::automatic) {
    return fmt::format("{} was asked for", name(request.algorithm));
  }
  constexpr std::array kNeeds{"", " in registered buffers", " in two registered buffers"};
  const Rule& rule = *chosen.rule;
  const std::string sizes =
      rule.max_bytes == kAnySize ? "any size" : "up to " + text::format_size(rule.max_bytes);
  return fmt::format(
      "the first rule that admits {} on {} rank{} is {} for up to {} ranks and {}{}; it comes from "
      "{}",
      text::format_size(request.bytes), topology.world, topology.world == 1 ? "" : "s",
      name(rule.algorithm), rule.max_world, sizes, kNeeds[static_cast<int>(rule.needs)],
      table_for(op, topology).origin);
}

std::vector<Algorithm> reachable_algorithms(const Operation& op, const Topology& topology) {
  std::vector<Algorithm> found;
  // A row that decides any call also decides the largest one that it admits.
  for (const Rule& rule : table_for(op, topology).rules) {
    for (const Reach reach : {Reach::plain, Reach::registered_in_place, Reach::registered}) {
      const Algorithm picked = plan(op, topology, {rule.max_bytes, reach}).method->algorithm;
      if (std::ranges::find(found, picked) == found.end()) found.push_back(picked);
    }
  }
  return found;
}

}  // namespace jitccl
