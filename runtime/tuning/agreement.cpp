#include "runtime/tuning/agreement.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/base/log.hpp"
#include "runtime/tuning/file.hpp"

namespace jitccl::tuning {
namespace {

constexpr std::size_t kMaxPathBytes = 1024;

struct Row {
  Op op;
  TunedRule rule;
};
static_assert(kMaxPathBytes + 2 + kMaxRules * sizeof(Row) <= bootstrap::Mesh::kMaxMessageBytes);

// An offer is the file's path, a zero byte and the rows. A rank with no profile sends nothing.

bootstrap::Message pack(const std::string& path, const TunedRules& rules) {
  std::string bytes = path.substr(0, kMaxPathBytes) + '\0';
  for (const auto& [op, list] : rules) {
    for (const TunedRule& rule : list) bytes += bootstrap::encode(Row{op->id, rule}).bytes;
  }
  return {bytes};
}

void unpack(const std::string& bytes, Topology& topology) {
  topology.tuning_file = bytes.substr(0, bytes.find('\0'));
  for (std::size_t at = topology.tuning_file.size() + 1; at < bytes.size(); at += sizeof(Row)) {
    const auto row = bootstrap::decode<Row>({bytes.substr(at, sizeof(Row))});
    topology.tuned_rules[&operation(row.op)].push_back(row.rule);
  }
}

/// Lines do not count.
bool say_the_same(const TunedRules& one, const TunedRules& other) {
  return std::ranges::equal(one, other, [](const auto& a, const auto& b) {
    return a.first == b.first &&
           std::ranges::equal(a.second, b.second, {}, format_rule, format_rule);
  });
}

}  // namespace

std::vector<TunedRule> agree_on_first(bootstrap::Group& group, const Operation& op,
                                      const std::function<std::vector<TunedRule>()>& own) {
  const auto offers =
      group.gather("read earlier timings", [&] { return pack("", {{&op, own()}}); });
  Topology told;
  for (const bootstrap::Message& offer : offers) {
    if (told.tuned_rules.empty()) unpack(offer.bytes, told);
  }
  return told.tuned_rules[&op];
}

void agree_on_rules(bootstrap::Group& group, const TuningFile& file, std::string_view device,
                    Topology& topology) {
  const Machine machine = Machine::of(device, topology);
  Tuning mine;
  const auto offers = group.gather("read the tuning file", [&] {
    mine = load(file);
    const Profile* profile = mine.find(machine);
    return profile != nullptr ? pack(mine.source, profile->rules) : bootstrap::Message{};
  });
  for (const std::string& warning : mine.warnings) log(LogLevel::warning, warning);

  const auto first = std::ranges::find_if(
      offers, [](const bootstrap::Message& offer) { return !offer.bytes.empty(); });
  if (first == offers.end()) {
    if (mine.source.empty()) return;
    log(LogLevel::info, fmt::format("{} has no profile for {}", mine.source, describe(machine)));
    return;
  }
  unpack(first->bytes, topology);
  const std::string adoption =
      fmt::format("rank {} uses the tuning of rank {}, from {}", group.rank(),
                  first - offers.begin(), topology.tuning_file);
  const Profile* own = mine.find(machine);
  if (say_the_same(own != nullptr ? own->rules : TunedRules{}, topology.tuned_rules)) {
    log(LogLevel::info, adoption);
  } else if (own != nullptr) {
    log(LogLevel::warning, fmt::format("{}; its own, from {}, differs", adoption, mine.source));
  } else {
    log(LogLevel::warning, fmt::format("{}; it has none for {}", adoption, describe(machine)));
  }
}

}  // namespace jitccl::tuning
