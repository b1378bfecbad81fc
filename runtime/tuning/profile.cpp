#include "runtime/tuning/profile.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>
#include <jitccl/error.hpp>
#include <map>
#include <tuple>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "templates/abi.cuh"

namespace jitccl::tuning {
namespace {

using Kind = Node::Kind;

constexpr std::array<std::string_view, 2> kPlacements{"separate", "shared"};
constexpr std::array<std::string_view, 7> kRuleKeys{"buffers", "above",  "up_to", "algorithm",
                                                    "threads", "blocks", "note"};
constexpr std::array<std::string_view, 10> kGemmKeys{
    "n", "k", "fp8", "above", "up_to", "algorithm", "tile", "stages", "cluster", "note"};
constexpr std::size_t kMaxWarnings = 20;

std::size_t index_among(std::span<const std::string_view> words, std::string_view word) {
  return std::ranges::find(words, text::fold(word), text::fold) - words.begin();
}

std::size_t parse_among(std::span<const std::string_view> words, std::string_view word,
                        std::string_view what) {
  if (const std::size_t index = index_among(words, word); index < words.size()) return index;
  throw Error(ErrorCode::invalid_argument, fmt::format("unknown {} {}. Valid values: {}", what,
                                                       text::quote(word), fmt::join(words, ", ")));
}

/// Reads nodes, and blames each mistake on its line.
struct Reader {
  std::string_view source;

  void expect(const Node& node, Kind kind, std::string_view what) const {
    constexpr std::array kForms{"null", "one word or number", "a list in [ ]", "an object in { }"};
    if (node.kind == kind) return;
    refuse_at(source, node.line,
              fmt::format("{} must be {}", what, kForms[static_cast<int>(kind)]));
  }

  [[nodiscard]] const Node& member(const Node& object, std::string_view key, Kind kind) const {
    const Node* found = object.find(key);
    if (found == nullptr) refuse_at(source, object.line, fmt::format("'{}' is missing", key));
    expect(*found, kind, text::quote(key));
    return *found;
  }

  template <class Parser>
  [[nodiscard]] auto parsed(const Node& scalar, Parser parse) const {
    try {
      return parse(scalar.text);
    } catch (const Error& error) {
      refuse_at(source, scalar.line, error.what());
    }
  }

  template <class Parser>
  [[nodiscard]] auto value(const Node& object, std::string_view key, Parser parse) const {
    return parsed(member(object, key, Kind::scalar), parse);
  }

  [[nodiscard]] int integer(const Node& object, std::string_view key, int most) const {
    return value(object, key, [&](std::string_view word) {
      return static_cast<int>(text::parse_integer(word, key, 1, most));
    });
  }

  [[nodiscard]] std::optional<std::size_t> size(const Node& object, std::string_view key) const {
    const Node* found = object.find(key);
    if (found == nullptr || found->kind == Kind::null) return std::nullopt;
    return value(object, key, [&](std::string_view word) { return text::parse_size(word, key); });
  }

  [[nodiscard]] unsigned buffer_kinds(const Node& rule) const {
    const Node* buffers = rule.find("buffers");
    if (buffers == nullptr || buffers->kind == Kind::null) return kAnyBufferKind;
    unsigned bits = 0;
    const bool is_list = buffers->kind == Kind::array;
    for (const Node& item : is_list ? std::span(buffers->children) : std::span(buffers, 1)) {
      expect(item, Kind::scalar, "a kind of buffers");
      bits |= bit_of(parsed(item, parse_buffer_kind));
    }
    if (bits == 0)
      refuse_at(source, buffers->line, "'buffers' is empty; leave it out for all kinds");
    return bits;
  }
};

TunedRule read_grid(const Reader& reader, const Node& rule, jit::Family family) {
  const auto parse_threads = [&](std::string_view word) {
    const auto threads = static_cast<int>(text::parse_integer(word, "threads", 1, kMaxThreads));
    check_threads(threads, family);
    return threads;
  };
  // The plan bounds the blocks further, to those that can be resident together.
  TunedRule own(Choice{.threads = reader.value(rule, "threads", parse_threads),
                       .max_blocks = reader.integer(rule, "blocks", kMaxBlocks)});
  own.buffer_kinds = reader.buffer_kinds(rule);
  return own;
}

TunedRule read_tiling(const Reader& reader, const Node& rule, jit::Family family) {
  const auto parse_fp8 = [](std::string_view word) { return text::parse_flag(word, "fp8"); };
  const Product product{static_cast<std::size_t>(reader.integer(rule, "n", INT_MAX)),
                        static_cast<std::size_t>(reader.integer(rule, "k", INT_MAX)),
                        rule.find("fp8") != nullptr && reader.value(rule, "fp8", parse_fp8)};
  const int stages = reader.integer(rule, "stages", gemm::kMaxStages);
  const int cluster =
      rule.find("cluster") != nullptr ? reader.integer(rule, "cluster", gemm::kMaxCluster) : 1;
  const auto parse_tiling = [&](std::string_view word) {
    Tiling wanted = gemm::parse_tile(word);
    wanted.stages = stages;
    wanted.cluster = cluster;
    // A rule is passed over on a processor with too little shared memory for it.
    const std::size_t most = most_shared_bytes(family);
    for (const gemm::TileCandidate& candidate : gemm::tile_candidates(family, product.fp8)) {
      const Tiling tiling{candidate.tiling.m, candidate.tiling.n, candidate.tiling.k, stages,
                          cluster};
      if (gemm::matches(tiling, wanted) && gemm::can_run(family, tiling, product.fp8, most))
        return tiling;
    }
    gemm::refuse_tiling(family, wanted, product.fp8, most);
  };
  TunedRule own(Choice{.tiling = reader.value(rule, "tile", parse_tiling)}, product);
  own.buffer_kinds = bit_of(BufferKind::plain);
  return own;
}

struct RuleFormat {
  std::span<const std::string_view> keys;
  /// Reads the keys that only this kind of operation has.
  TunedRule (*read)(const Reader& reader, const Node& rule, jit::Family family);
};
constexpr ByKind<RuleFormat> kFormats{RuleFormat{kRuleKeys, read_grid},
                                      RuleFormat{kGemmKeys, read_tiling}};

std::span<const std::string_view> keys_of(const Operation& op) { return kFormats[op.kind()].keys; }

const Node* unknown_key(const Node& rule, const Operation& op) {
  const auto found = std::ranges::find_if(rule.children, [&](const Node& member) {
    return index_among(keys_of(op), member.key) == keys_of(op).size();
  });
  return found == rule.children.end() ? nullptr : &*found;
}

const Operation* find_operation(std::string_view name) {
  for (const Operation* op : operations()) {
    if (text::fold(op->name) == text::fold(name)) return op;
  }
  return nullptr;
}

void warn(Tuning& tuning, const Node& node, std::string_view problem) {
  if (tuning.warnings.size() == kMaxWarnings) return;
  tuning.warnings.push_back(fmt::format("{}:{}: {}", tuning.source, node.line, problem));
}

Profile read_profile(const Node& node, Tuning& tuning) {
  const Reader reader{tuning.source};
  Profile profile{.machine = read_machine(node, tuning.source), .line = node.line};
  std::size_t count = 0;
  for (const Node& list : reader.member(node, "operations", Kind::object).children) {
    const Operation* op = find_operation(list.key);
    if (op == nullptr) {
      warn(tuning, list, fmt::format("unknown operation {} is ignored", text::quote(list.key)));
      continue;
    }
    reader.expect(list, Kind::array, fmt::format("the rules of {}", op->name));
    for (const Node& item : list.children) {
      if (++count > kMaxRules) {
        refuse_at(tuning.source, item.line,
                  fmt::format("a profile holds at most {} rules", kMaxRules));
      }
      if (const auto rule = read_rule(item, *op, profile.machine.family, tuning.source)) {
        profile.rules[op].push_back(*rule);
      } else {
        const Node& key = *unknown_key(item, *op);
        warn(tuning, key,
             fmt::format("a rule with the unknown key {} is ignored. Valid keys: {}",
                         text::quote(key.key), fmt::join(keys_of(*op), ", ")));
      }
    }
  }
  return profile;
}

using Identity = std::tuple<jit::Family, Placement, int, std::string>;

Identity identity(const Machine& machine) {
  return {machine.family, machine.placement, machine.world, text::fold(machine.device)};
}

/// Exact, unlike text::format_size.
std::string size_literal(std::size_t bytes) {
  for (const auto& [shift, suffix] : {std::pair(30, 'G'), {20, 'M'}, {10, 'K'}}) {
    if (bytes != 0 && bytes % (std::size_t{1} << shift) == 0) {
      return fmt::format(R"("{}{}")", bytes >> shift, suffix);
    }
  }
  return std::to_string(bytes);
}

}  // namespace

bool Machine::operator==(const Machine& other) const { return identity(*this) == identity(other); }

std::string_view name_of(Placement placement) {
  return kPlacements.at(static_cast<int>(placement));
}

BufferKind parse_buffer_kind(std::string_view word) {
  return kBufferKinds.at(parse_among(kBufferKindNames, word, "buffers"));
}

std::string describe(const Machine& machine) {
  return fmt::format("{} ({}), {}, {} rank{}", machine.device, name(machine.family),
                     name_of(machine.placement), machine.world, machine.world == 1 ? "" : "s");
}

const Profile* Tuning::find(const Machine& machine) const {
  const auto found = std::ranges::find(profiles, machine, &Profile::machine);
  return found == profiles.end() ? nullptr : &*found;
}

void check_threads(int threads, jit::Family family) {
  const int wave = wave_size(family);
  if (threads >= wave && threads <= kMaxThreads && threads % wave == 0) return;
  throw Error(ErrorCode::invalid_argument,
              fmt::format("threads must be a multiple of {}, the wave size of {}, up to {}; not {}",
                          wave, name(family), kMaxThreads, threads));
}

Machine read_machine(const Node& profile, std::string_view source) {
  const Reader reader{source};
  reader.expect(profile, Kind::object, "a profile");
  const auto parse_placement = [](std::string_view word) {
    return static_cast<Placement>(parse_among(kPlacements, word, "placement"));
  };
  return {reader.member(profile, "device", Kind::scalar).text,
          reader.value(profile, "family", jit::parse_family),
          reader.value(profile, "placement", parse_placement),
          reader.integer(profile, "world", kMaxRanks)};
}

std::optional<TunedRule> read_rule(const Node& rule, const Operation& op, jit::Family family,
                                   std::string_view source) {
  const Reader reader{source};
  reader.expect(rule, Kind::object, "a rule");
  // It may be a condition, without which the rule would take calls that it is not meant for.
  if (unknown_key(rule, op) != nullptr) return std::nullopt;

  const auto parse_method = [&](std::string_view word) {
    return op.method(parse_algorithm(word)).algorithm;
  };
  TunedRule own = kFormats[op.kind()].read(reader, rule, family);
  own.algorithm = reader.value(rule, "algorithm", parse_method);
  own.line = rule.line;
  own.max_bytes = reader.size(rule, "up_to").value_or(kAnySize);
  if (const auto above = reader.size(rule, "above")) {
    if (*above >= own.max_bytes) refuse_at(source, rule.line, "'above' must be less than 'up_to'");
    own.min_bytes = *above + 1;
  }
  return own;
}

std::string format_rule(const TunedRule& rule) {
  std::vector<std::string> kinds;
  for (std::size_t i = 0; i < kBufferKinds.size(); ++i) {
    if ((rule.buffer_kinds & bit_of(kBufferKinds.at(i))) == 0) continue;
    kinds.push_back(fmt::format(R"("{}")", kBufferKindNames.at(i)));
  }
  std::string line = "{";
  const bool is_gemm = rule.product.n != 0;
  if (is_gemm) {
    line += fmt::format(R"("n": {}, "k": {}, {})", rule.product.n, rule.product.k,
                        rule.product.fp8 ? R"("fp8": true, )" : "");
    kinds.clear();
  }
  if (kinds.size() == 1) line += fmt::format(R"("buffers": {}, )", kinds[0]);
  if (kinds.size() == 2) line += fmt::format(R"("buffers": [{}], )", fmt::join(kinds, ", "));
  if (rule.min_bytes != 0)
    line += fmt::format(R"("above": {}, )", size_literal(rule.min_bytes - 1));
  if (rule.max_bytes != kAnySize)
    line += fmt::format(R"("up_to": {}, )", size_literal(rule.max_bytes));
  if (is_gemm) {
    return line + fmt::format(R"("algorithm": "{}", "tile": "{}", "stages": {}, "cluster": {}}})",
                              name(rule.algorithm), gemm::tile_name(rule.tiling),
                              rule.tiling.stages, rule.tiling.cluster);
  }
  return line + fmt::format(R"("algorithm": "{}", "threads": {}, "blocks": {}}})",
                            name(rule.algorithm), rule.threads, rule.max_blocks);
}

Tuning parse_tuning(std::string_view bytes, std::string_view source) {
  if (bytes.size() > kMaxFileBytes) {
    refuse_at(source, 1, "a tuning file may hold at most " + text::format_size(kMaxFileBytes));
  }
  Tuning tuning{.source = std::string(source)};
  const std::string content = text::read_utf8(bytes, source);
  if (text::trim(content).empty()) return tuning;
  const Reader reader{source};
  const Node root = parse_document(content, source);
  reader.expect(root, Kind::object, "a tuning file");
  if (const int version = reader.integer(root, "version", INT_MAX); version != kVersion) {
    refuse_at(source, root.find("version")->line,
              fmt::format("this jitccl reads version {} of the format, not {}; use a newer jitccl",
                          kVersion, version));
  }
  std::map<Identity, int> lines;  // A file has room for over ten thousand profiles.
  for (const Node& node : reader.member(root, "profiles", Kind::array).children) {
    Profile profile = read_profile(node, tuning);
    if (const auto [earlier, is_new] = lines.emplace(identity(profile.machine), profile.line);
        !is_new) {
      refuse_at(source, node.line,
                fmt::format("line {} already has a profile for this device, family, placement and "
                            "world",
                            earlier->second));
    }
    tuning.profiles.push_back(std::move(profile));
  }
  return tuning;
}

}  // namespace jitccl::tuning
