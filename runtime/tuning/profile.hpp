#pragma once

// What a tuning file means. docs/tuning.md describes the format.

#include <optional>

#include "runtime/dispatch/plan.hpp"
#include "runtime/tuning/document.hpp"

namespace jitccl::tuning {

inline constexpr int kVersion = 1;
inline constexpr std::size_t kMaxFileBytes = 1 * kMiB;
/// Of one profile, which must fit a message between ranks.
inline constexpr std::size_t kMaxRules = 250;

/// What a profile is for.
struct Machine {
  std::string device;
  jit::Family family = jit::Family::sm90;
  Placement placement = Placement::separate;
  int world = 1;

  static Machine of(std::string_view device, const Topology& topology) {
    return {std::string(device), topology.family, topology.placement, topology.world};
  }
  /// Letter case and blanks in the device's name do not count.
  bool operator==(const Machine& other) const;
};

std::string_view name_of(Placement placement);
/// Throws Error{invalid_argument} with the valid values.
BufferKind parse_buffer_kind(std::string_view word);
std::string describe(const Machine& machine);

struct Profile {
  Machine machine;
  TunedRules rules;
  int line = 0;
};

struct Tuning {
  std::string source;  ///< The file's path; empty if there is none.
  std::vector<Profile> profiles;
  std::vector<std::string> warnings;  ///< What was passed over, each with its file and line.

  [[nodiscard]] const Profile* find(const Machine& machine) const;
};

/// Throws Error{invalid_argument} with `source` and the line of the first mistake. A blank text has
/// no profiles, and one of more than kMaxFileBytes is refused unread.
Tuning parse_tuning(std::string_view bytes, std::string_view source);

/// Throws Error{invalid_argument} unless the family's kernels can run blocks of this size.
void check_threads(int threads, jit::Family family);

// Parts of a document, for editing one. The first two throw as `parse_tuning` does.
Machine read_machine(const Node& profile, std::string_view source);
/// Nothing for a rule with a key that this version does not know.
std::optional<TunedRule> read_rule(const Node& rule, const Operation& op, jit::Family family,
                                   std::string_view source);
/// One line of JSON.
std::string format_rule(const TunedRule& rule);

}  // namespace jitccl::tuning
