#pragma once

// Describes a command without CLI11, which is slow to compile and stays in main.cpp.

#include <functional>
#include <jitccl/error.hpp>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime/base/environment.hpp"

namespace jitccl::cli {

enum class Status { done = 0, failed = 1, usage = 2 };

struct Option {
  enum class Kind {
    value,     ///< Given at most once.
    list,      ///< Given by commas or by repetition.
    repeated,  ///< Given by repetition alone, as a path may hold a comma.
    flag,
  };

  std::string name;  ///< "--dtype"
  std::string help;
  Kind kind = Kind::value;
};

/// Ends the command with Status::usage, as any Error{invalid_argument} does. Whatever else a
/// command throws ends it with Status::failed.
[[noreturn]] void usage_error(const std::string& message);

/// What the user typed, by option name. List items are split and trimmed, and never empty.
class Arguments {
 public:
  using Values = std::map<std::string, std::vector<std::string>, std::less<>>;
  explicit Arguments(Values values) : values_(std::move(values)) {}

  [[nodiscard]] bool has(std::string_view option) const { return values_.contains(option); }
  /// Every command takes --json.
  [[nodiscard]] bool json() const { return has("--json"); }

  /// Each value, through `parse(std::string_view)`. Its Error is a usage error of this option.
  template <class Parser>
  [[nodiscard]] auto list(std::string_view option, Parser parse) const {
    std::vector<std::invoke_result_t<Parser, std::string_view>> parsed;
    const auto found = values_.find(option);
    if (found == values_.end()) return parsed;
    try {
      for (const std::string& text : found->second) parsed.push_back(parse(text));
    } catch (const Error& error) {
      blame(option, error);
    }
    return parsed;
  }

  /// Parses an option with one value. The result is empty if it was not given.
  template <class Parser>
  [[nodiscard]] auto value(std::string_view option, Parser parse) const {
    auto parsed = list(option, parse);
    return parsed.empty() ? std::nullopt : std::optional(std::move(parsed.front()));
  }

  // A size ("8M") or a whole number from `least` to `most`.
  [[nodiscard]] std::vector<std::uint64_t> sizes(std::string_view option) const;
  [[nodiscard]] std::optional<std::uint64_t> size(std::string_view option) const;
  [[nodiscard]] std::vector<int> integers(std::string_view option, int least, int most) const;
  [[nodiscard]] std::optional<int> integer(std::string_view option, int least, int most) const;
  /// The index of the option's value among `words`, however it is spelled.
  [[nodiscard]] std::optional<std::size_t> choice(std::string_view option,
                                                  const std::vector<std::string_view>& words) const;

 private:
  [[noreturn]] static void blame(std::string_view option, const Error& error);

  Values values_;
};

struct Command {
  std::string name;
  std::string help;
  std::vector<Option> options;
  /// Prints through output.hpp. Warnings already go to standard error.
  std::function<Status(const Arguments&, const Settings&)> run;
  std::vector<Command> subcommands;  ///< In place of `run`.
  bool reports_variables = false;    ///< Then it runs even if a variable is refused.
};

Command doctor_command();
Command warm_command();
Command show_command();
Command explain_command();
Command cache_command();
Command check_command();
Command bench_command();
Command tune_command();

}  // namespace jitccl::cli
