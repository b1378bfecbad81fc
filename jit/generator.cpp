#include "jit/generator.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <jitccl/error.hpp>
#include <optional>

#include "cache/key.hpp"
#include "jit/text.hpp"

namespace jitccl::jit {
namespace {

void validate(const KernelSpec& spec) {
  constexpr std::size_t kMaxName = 200;  // It also names a file.
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  const auto require = [&](bool holds, std::string_view rule) {
    if (holds) return;
    throw Error(ErrorCode::invalid_argument,
                fmt::format("Kernel {}: {}.", text::quote(spec.name), rule));
  };
  require(!spec.name.empty() && spec.name.size() <= kMaxName &&
              spec.name.find_first_not_of(kLetters) == std::string::npos,
          "the name must be an identifier of at most 200 characters");
  require(spec.title.find_first_of("\r\n") == std::string::npos, "the title must be one line");
  require(spec.max_threads >= 1 && spec.max_threads <= 1024, "a block has 1 to 1024 threads");
  require(spec.min_blocks >= 1, "min_blocks must be at least 1");
}

std::string instantiate(const KernelSpec& spec) {
  std::string arguments;
  for (const std::string& argument : spec.template_arguments) {
    arguments += (arguments.empty() ? "<" : argument.starts_with('\n') ? "," : ", ") + argument;
  }
  if (!arguments.empty()) arguments += '>';
  std::string text = fmt::format("// {}, {}\n", spec.title, spec.target.code_name());
  if (spec.trace) text += fmt::format("#define JITCCL_TRACE {:#x}U\n", *spec.trace);
  text += fmt::format("#include \"arch/{}.cuh\"\n", spec.target.primitives());
  if (!spec.more_primitives.empty()) {
    text += fmt::format("#include \"arch/{}.cuh\"\n", spec.more_primitives);
  }
  text += fmt::format("#include \"{}\"\n", spec.header);
  if (spec.companion && spec.companion->header != spec.header)
    text += fmt::format("#include \"{}\"\n", spec.companion->header);
  if (const auto& user = spec.user) {
    // The blank line is for a text that ends in a backslash.
    text += fmt::format("{}#line 1 \"{}\"\n{}\n\n", user->before, kUsersFile, user->text);
    text += fmt::format("#line {} \"{}.cu\"\n{}", std::ranges::count(text, '\n') + 2, spec.name,
                        user->after);
  }
  const auto add_entry = [&](std::string_view name, std::string_view args_type,
                             std::string_view function) {
    text += fmt::format(
        "\n"
        "JITCCL_KERNEL({}, {}) {}(JITCCL_ARGS({}) args) {{\n"
        "  {}(args);\n"
        "}}\n",
        spec.max_threads, spec.min_blocks, name, args_type, function);
  };
  add_entry(spec.name, spec.args_type, spec.function + arguments);
  if (const auto& second = spec.companion)
    add_entry(second->name, second->args_type, second->function);
  return text;
}

/// What follows "#WORD" on the line, if the line is that directive.
std::optional<std::string_view> directive(std::string_view line, std::string_view word) {
  line = text::trim(line);
  if (!line.starts_with('#')) return {};
  line = text::trim(line.substr(1));
  if (!line.starts_with(word)) return {};
  return text::trim(line.substr(word.size()));
}

/// Each template is entered at most once, which also ends any cycle of includes.
void expand(std::string_view file, std::string_view rest, const Templates& templates, Source& out) {
  out.expanded += fmt::format("#line 1 \"{}\"\n", file);
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = text::take_line(rest);
    if (const auto operand = directive(line, "include")) {
      const bool quoted = operand->starts_with('"');
      const auto found =
          quoted ? templates.find(operand->substr(1, operand->find('"', 1) - 1)) : templates.end();
      if (found == templates.end()) {
        throw Error(ErrorCode::compile_failed,
                    fmt::format("{}:{}: #include {} names no file under templates/.", file, number,
                                *operand));
      }
      if (std::ranges::count(out.includes, found->first) == 0) {
        out.includes.push_back(found->first);
        expand(found->first, found->second, templates, out);
        out.expanded += fmt::format("#line {} \"{}\"", number + 1, file);
      }
    } else if (!directive(line, "pragma").value_or("").starts_with("once")) {
      out.expanded += line;
    }
    out.expanded += '\n';
  }
}

}  // namespace

KernelSpec traced(KernelSpec spec) {
  spec.trace = static_cast<std::uint32_t>(cache::digest({spec.name}).low);
  spec.title += ", traced";
  spec.name += "_traced";
  return spec;
}

Source generate(const KernelSpec& spec, const Templates& templates) {
  validate(spec);
  Source source{.file = spec.name + ".cu",
                .text = instantiate(spec),
                .has_users_text = spec.user.has_value()};
  expand(source.file, source.text, templates, source);
  return source;
}

}  // namespace jitccl::jit
