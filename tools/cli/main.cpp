// Turns the command table into a command line, and an outcome into an exit status.

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <nlohmann/json.hpp>

#include "jit/text.hpp"
#include "runtime/log.hpp"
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
  return options;
}

void describe(CLI::App& app, const Command& command) {
  app.allow_extras();  // So that the refusal can list what is valid.
  app.require_subcommand(0, 1);
  for (const auto& [name, help, kind] : options_of(command)) {
    if (kind == Kind::flag) {
      app.add_flag(name)->description(help)->disable_flag_override();
      continue;
    }
    CLI::Option* option = app.add_option(name)->description(help);
    option->type_name(kind == Kind::list ? "LIST" : "VALUE");
    // Further words belong to a list, as in "--dtype f16, bf16".
    if (kind != Kind::value) option->take_all()->allow_extra_args();
  }
  for (const Command& child : command.subcommands) {
    describe(*app.add_subcommand(child.name, child.help), child);
  }
}

std::vector<std::string> split_list(const std::vector<std::string>& words) {
  std::vector<std::string> items;
  for (const std::string& word : words) {
    std::istringstream stream(word);
    for (std::string item; std::getline(stream, item, ',');) {
      if (!text::trim(item).empty()) items.emplace_back(text::trim(item));
    }
  }
  return items;
}

void collect(const CLI::App& app, const Command& command, Arguments::Values& values) {
  for (const auto& [name, help, kind] : options_of(command)) {
    const std::vector<std::string>& words = app.get_option(name)->results();
    if (words.empty()) continue;
    values[name] = kind == Kind::list ? split_list(words) : words;
    // An unset shell variable must not widen a selection to everything.
    if (values[name].empty()) usage_error(fmt::format("{} needs a value. {}", name, help));
  }
}

template <class Named>
std::string names_of(const std::vector<Named>& all) {
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const Named& each : all) names.push_back(each.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

void refuse_extras(const CLI::App& app, const Command& command) {
  const std::vector<std::string> extras = app.remaining();
  if (extras.empty()) return;
  const std::string& word = extras.front();
  if (!command.subcommands.empty() && !word.starts_with('-')) {
    usage_error(fmt::format("unknown command {}; valid commands: {}", text::quote(word),
                            names_of(command.subcommands)));
  }
  usage_error(fmt::format("{} does not take {}; valid options: {}, --help", command.name,
                          text::quote(word), names_of(options_of(command))));
}

/// The command that was asked for. Fills `values` with the options on the way to it.
const Command& resolve(const CLI::App& root, const Command& table, Arguments::Values& values) {
  const CLI::App* app = &root;
  const Command* command = &table;
  while (true) {
    refuse_extras(*app, *command);
    collect(*app, *command, values);
    if (app->get_subcommands().empty()) return *command;
    app = app->get_subcommands().front();
    command = &*std::ranges::find(command->subcommands, app->get_name(), &Command::name);
  }
}

Status run(int argc, char** argv) {
  const Command table = program();
  CLI::App app(table.help, table.name);
  describe(app, table);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    print(app.help());
    return Status::done;
  } catch (const CLI::ParseError& error) {
    usage_error(fmt::format("{}; --help lists the options and their values", error.what()));
  }

  Arguments::Values values;
  const Command& command = resolve(app, table, values);
  const Arguments arguments(std::move(values));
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
