#include "runtime/tuning/merge.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "jit/text.hpp"

namespace jitccl::tuning {
namespace {

/// Adds the last item of an array or object whose own line is indented by `indent`.
void append(std::string& text, const Node& parent, std::size_t indent, std::string_view item) {
  const std::string margin = '\n' + std::string(indent, ' ');
  if (parent.children.empty()) {
    text.insert(parent.begin + 1, fmt::format("{0}  {1}{0}", margin, item));
  } else {
    text.insert(parent.children.back().end, fmt::format(",{}  {}", margin, item));
  }
}

/// Joins each finding to the one before it, if they touch and are `alike`.
template <class Alike>
std::vector<Finding> joined(std::span<const Finding> findings, Alike alike) {
  std::vector<Finding> runs;
  for (const Finding& next : findings) {
    if (!runs.empty() && runs.back().buffer_kind == next.buffer_kind &&
        runs.back().product == next.product && next.min_bytes != 0 &&
        runs.back().max_bytes == next.min_bytes - 1 && alike(runs.back(), next)) {
      runs.back().max_bytes = next.max_bytes;
    } else {
      runs.push_back(next);
    }
  }
  return runs;
}

bool overlaps(const TunedRule& rule, const Finding& finding) {
  return (rule.buffer_kinds & bit_of(finding.buffer_kind)) != 0 &&
         rule.product == finding.product && rule.min_bytes <= finding.max_bytes &&
         finding.min_bytes <= rule.max_bytes;
}

/// The parts of a rule that no finding covers.
std::vector<TunedRule> remainder(const TunedRule& whole, std::span<const Finding> covered) {
  std::vector<TunedRule> parts{whole};
  for (const Finding& finding : covered) {
    std::vector<TunedRule> left;
    for (TunedRule rule : parts) {
      if (!overlaps(rule, finding)) {
        left.push_back(rule);
        continue;
      }
      const unsigned others = rule.buffer_kinds & ~bit_of(finding.buffer_kind);
      if (others != 0) left.emplace_back(rule).buffer_kinds = others;
      rule.buffer_kinds = bit_of(finding.buffer_kind);
      if (rule.min_bytes < finding.min_bytes)
        left.emplace_back(rule).max_bytes = finding.min_bytes - 1;
      if (rule.max_bytes > finding.max_bytes)
        left.emplace_back(rule).min_bytes = finding.max_bytes + 1;
    }
    parts = std::move(left);
  }
  return parts;
}

std::string with_note(std::string rule, const Node& original) {
  const Node* note = original.find("note");
  if (note != nullptr) rule.insert(rule.size() - 1, R"(, "note": )" + string_literal(note->text));
  return rule;
}

std::string merged_list(std::string_view text, std::string_view source, const Node& list,
                        const Operation& op, jit::Family family,
                        std::span<const Finding> findings) {
  const auto covered = joined(findings, [](const Finding&, const Finding&) { return true; });
  constexpr std::string_view kMargin = "\n          ";
  std::vector<std::string> lines;
  std::string comments;  // They wait for the next rule, since none may come before a comma.
  std::size_t read = list.begin + 1;
  const auto keep_comments = [&](std::size_t end) {
    for (const auto comment : comments_in(text.substr(read, end - read))) {
      comments += fmt::format("{}{}", kMargin, comment);
    }
  };
  const auto add = [&](std::string_view rule) {
    lines.push_back(fmt::format("{}{}{}", std::exchange(comments, ""), kMargin, rule));
  };
  for (const Node& item : list.children) {
    keep_comments(item.begin);
    read = item.end;
    const auto rule = read_rule(item, op, family, source);
    if (rule &&
        std::ranges::any_of(covered, [&](const Finding& one) { return overlaps(*rule, one); })) {
      for (const TunedRule& part : remainder(*rule, covered))
        add(with_note(format_rule(part), item));
    } else {
      add(text.substr(item.begin, item.end - item.begin));
    }
  }
  keep_comments(list.end - 1);
  const auto same_choice = [](const Finding& a, const Finding& b) { return a.choice == b.choice; };
  for (const Finding& finding : joined(findings, same_choice)) {
    if (!finding.choice) continue;
    TunedRule rule(*finding.choice, finding.product);
    rule.buffer_kinds = bit_of(finding.buffer_kind);
    rule.min_bytes = finding.min_bytes;
    rule.max_bytes = finding.max_bytes;
    add(format_rule(rule));
  }
  if (lines.empty() && comments.empty()) return "[]";
  return fmt::format("[{}{}\n        ]", fmt::join(lines, ","), comments);
}

}  // namespace

std::string merge(std::string_view bytes, std::string_view source, const Machine& machine,
                  const Operation& op, std::span<const Finding> findings) {
  parse_tuning(bytes, source);
  std::string content = text::read_utf8(bytes, source);
  if (text::trim(content).empty()) {
    content = fmt::format("{{\n  \"version\": {},\n  \"profiles\": []\n}}\n", kVersion);
  }
  // Each round adds the next level that is missing.
  while (true) {
    const Node root = parse_document(content, source);
    const Node& profiles = *root.find("profiles");
    const auto profile = std::ranges::find(
        profiles.children, machine, [&](const Node& node) { return read_machine(node, source); });
    if (profile == profiles.children.end()) {
      append(content, profiles, 2,
             fmt::format("{{\n      \"device\": {}, \"family\": \"{}\", \"placement\": \"{}\", "
                         "\"world\": {},\n      \"operations\": {{}}\n    }}",
                         string_literal(machine.device), name(machine.family),
                         name_of(machine.placement), machine.world));
      continue;
    }
    const Node& lists = *profile->find("operations");
    const Node* list = lists.find(op.name);
    if (list == nullptr) {
      append(content, lists, 6, fmt::format(R"("{}": [])", op.name));
      continue;
    }
    content.replace(list->begin, list->end - list->begin,
                    merged_list(content, source, *list, op, machine.family, findings));
    parse_tuning(content, source);  // It may now have too many rules.
    return content;
  }
}

}  // namespace jitccl::tuning
