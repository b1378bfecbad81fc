// Turns the command table into a command line, and an outcome into an exit status.

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>
#include <ranges>
#include <span>

#include "jit/text.hpp"
#include "runtime/base/log.hpp"
#include "tools/cli/command.hpp"
#include "tools/cli/output.hpp"

namespace jitccl::cli {
namespace {

using Kind = Option::Kind;

Command program() {
  return {.name = "jitccl",
          .help = "Multi-GPU communication kernels, generated at first call",
          .options = {{"--version", "Print the version", Kind::flag}},
          .subcommands = {
              doctor_command(),
              warm_command(),
              show_command(),
              explain_command(),
              cache_command(),
              check_command(),
              bench_command(),
              tune_command(),
          }};
}

std::vector<Option> options_of(const Command& command) {
  std::vector<Option> options = command.options;
  options.push_back({"--json", "Print one JSON value on standard output", Kind::flag});
  options.push_back({"--help", "Print this help; so does -h", Kind::flag});
  return options;
}

/// A command line: the command that it asks for, and the options on the way to that.
struct Invocation {
  const Command* command = nullptr;
  std::string path;  ///< "jitccl cache prune"
  Arguments::Values values;
};

std::string help_for(const Command& command, std::string_view path) {
  std::string text = fmt::format("{}\nUsage: {} [OPTIONS]{}\n\nOptions:\n", command.help, path,
                                 command.subcommands.empty() ? "" : " COMMAND");
  for (const auto& [name, help, kind] : options_of(command)) {
    const char* value = kind == Kind::flag ? "" : kind == Kind::list ? " LIST" : " VALUE";
    text += fmt::format("  {:27} {}\n", name + value, help);
  }
  if (!command.subcommands.empty()) text += "\nCommands:\n";
  for (const Command& child : command.subcommands) {
    text += fmt::format("  {:27} {}\n", child.name, child.help);
  }
  return text;
}

template <class Named>
std::string names_of(const std::vector<Named>& all) {
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const Named& each : all) names.push_back(each.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

/// Adds the words that were given for an option to its `values`.
void add_values(const Option& option, std::span<const std::string_view> words,
                std::vector<std::string>& values) {
  for (const std::string_view word : words) {
    if (option.kind != Kind::list) {
      values.emplace_back(word);
      continue;
    }
    for (const auto part : std::views::split(word, ',')) {
      const std::string_view item = text::trim({part.begin(), part.end()});
      if (!item.empty()) values.emplace_back(item);
    }
  }
  if (option.kind == Kind::flag) {
    if (!values.empty()) usage_error(fmt::format("{} takes no value", option.name));
    return;
  }
  // An unset shell variable must not widen a selection to everything.
  if (values.empty()) usage_error(fmt::format("{} needs a value. {}", option.name, option.help));
  if (option.kind == Kind::value && values.size() > 1) {
    usage_error(fmt::format("{} may be given only once", option.name));
  }
}

Invocation parse(const Command& table, std::span<char* const> line) {
  Invocation found{&table, table.name};
  for (auto next = line.begin(); next != line.end() && !found.values.contains("--help");) {
    const Command& command = *found.command;
    const std::string_view word = *next++;
    if (!command.subcommands.empty() && !word.starts_with('-')) {
      const auto child = std::ranges::find(command.subcommands, word, &Command::name);
      if (child == command.subcommands.end()) {
        usage_error(fmt::format("unknown command {}; valid commands: {}", text::quote(word),
                                names_of(command.subcommands)));
      }
      found.command = &*child;
      found.path += ' ' + child->name;
      continue;
    }
    const std::vector<Option> options = options_of(command);
    const std::size_t sign = word.find('=');
    const auto option =
        std::ranges::find(options, word == "-h" ? "--help" : word.substr(0, sign), &Option::name);
    if (option == options.end()) {
      usage_error(fmt::format("{} does not take {}; valid options: {}", command.name,
                              text::quote(word), names_of(options)));
    }
    std::vector<std::string_view> words;
    if (sign != std::string_view::npos) words.push_back(word.substr(sign + 1));
    if (option->kind != Kind::flag && words.empty() && next != line.end())
      words.emplace_back(*next++);
    // Further words belong to a list, as in "--dtype f16, bf16".
    const bool takes_many = option->kind == Kind::list || option->kind == Kind::repeated;
    while (takes_many && next != line.end() && **next != '-') words.emplace_back(*next++);
    add_values(*option, words, found.values[option->name]);
  }
  return found;
}

Status run(int argc, char** argv) {
  const Command table = program();
  Invocation invocation = parse(table, std::span(argv, argc).subspan(std::min(argc, 1)));
  const Command& command = *invocation.command;
  const Arguments arguments(std::move(invocation.values));
  if (arguments.has("--help")) {
    print(help_for(command, invocation.path));
    return Status::done;
  }
  if (arguments.has("--version")) {
    arguments.json() ? print_json({{"version", JITCCL_VERSION}})
                     : print("jitccl " JITCCL_VERSION "\n");
    return Status::done;
  }
  if (!command.run) {
    usage_error(fmt::format("a command is needed; valid commands: {}. --help describes them",
                            names_of(command.subcommands)));
  }

  const Environment environment = survey_environment();
  if (!command.reports_variables) environment.require_valid();
  const Settings& settings = environment.settings;
  const auto show = [](LogLevel level, std::string_view message) {
    print_note(fmt::format("jitccl: {}: {}", name(level), message));
  };
  set_log_handler(show, settings.log_level);
  return command.run(arguments, settings);
}

/// Makes lost output an error that `print` reports.
void guard_standard_streams() {
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  // A closed stream's number would go to the next file opened, and our output with it.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

Status run_and_report(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    print_note(fmt::format("jitccl: {}", error.what()));
    const auto* ours = dynamic_cast<const Error*>(&error);
    const bool usage = ours != nullptr && ours->code() == ErrorCode::invalid_argument;
    return usage ? Status::usage : Status::failed;
  }
}

}  // namespace
}  // namespace jitccl::cli

int main(int argc, char** argv) {
  jitccl::cli::guard_standard_streams();
  return static_cast<int>(jitccl::cli::run_and_report(argc, argv));
}
