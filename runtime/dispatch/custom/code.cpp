#include "runtime/dispatch/custom/code.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>
#include <jitccl/error.hpp>

#include "jit/files.hpp"
#include "jit/text.hpp"
#include "runtime/dispatch/custom/declaration.hpp"

namespace jitccl::custom {
namespace {

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

CodeRef sealed(Code code) {
  code.digest = cache::digest({name(code.role), code.text, code.constants()});
  return {std::make_shared<const Code>(std::move(code))};
}

}  // namespace

std::string_view name(Role role) { return role == Role::epilogue ? "epilogue" : "kernel"; }

std::string Code::describe() const {
  if (origin.kind == jit::Origin::whole_file) {
    return fmt::format("the {} in {}", name(role), origin.file);
  }
  return fmt::format("the {} at {}:{}", name(role), origin.file, origin.first_line(text));
}

void Code::refuse(std::string_view problem) const {
  throw Error(ErrorCode::invalid_argument, fmt::format("{} {}", describe(), problem));
}

bool Code::takes_tensors() const {
  return std::ranges::count(parameters, Parameter::tensor, &Parameter::kind) != 0;
}

bool Code::has_dtype() const {
  return std::ranges::count(template_parameters, TemplateParameter::dtype,
                            &TemplateParameter::kind) != 0;
}

std::string Code::constants() const {
  std::vector<std::string> list;
  for (const auto& [kind, parameter, value] : template_parameters) {
    if (value) list.push_back(fmt::format("{}={}", parameter, *value));
  }
  return fmt::format("{}", fmt::join(list, ","));
}

CodeRef make_code(Role role, std::string_view text, jit::Origin origin) {
  if (text.size() > kMaxTextBytes) {
    refuse(fmt::format("{}: the {} is larger than the limit of {}", origin.file, name(role),
                       text::format_size(kMaxTextBytes)));
  }
  // The same code then has the same key, whichever editor saved it.
  const std::string whole = text::read_utf8(text, origin.file);
  constexpr std::string_view kBlanks = " \t\n\f\v";
  const std::size_t start = std::min(whole.find_first_not_of(kBlanks), whole.size());
  if (origin.kind == jit::Origin::call_end) {
    origin.line -= static_cast<int>(std::ranges::count(whole, '\n'));
  }
  origin.line += static_cast<int>(std::ranges::count(whole.substr(0, start), '\n'));

  Code code;
  code.role = role;
  code.text = whole.substr(start, whole.find_last_not_of(kBlanks) + 1 - start);
  code.origin = std::move(origin);
  static_cast<Declaration&>(code) = read_declaration(role, code.text, code.origin);
  return sealed(std::move(code));
}

CodeRef read_code(Role role, const std::filesystem::path& file) {
  return make_code(role, jit::read_file(file, kMaxTextBytes),
                   {file.string(), 1, jit::Origin::whole_file});
}

CodeRef with_constant(const Code& code, std::string_view constant, int value) {
  Code changed = code;
  std::vector<TemplateParameter*> matches;
  std::vector<std::string_view> valid;
  for (TemplateParameter& parameter : changed.template_parameters) {
    if (parameter.kind != TemplateParameter::constant) continue;
    if (parameter.name == constant) {
      matches = {&parameter};
      break;
    }
    if (text::fold(parameter.name) == text::fold(constant)) matches.push_back(&parameter);
    valid.emplace_back(parameter.name);
  }
  if (matches.size() != 1) {
    if (valid.empty()) valid.emplace_back("none");
    refuse(fmt::format("{} has no constant {}. Valid values: {}", code.describe(),
                       text::quote(constant), fmt::join(valid, ", ")));
  }
  matches.front()->value = value;
  return sealed(std::move(changed));
}

CodeRef with_constants(CodeRef code, std::string_view list) {
  while (!list.empty()) {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(std::min(item.size() + 1, list.size()));
    const std::size_t sign = item.find('=');
    if (sign == std::string_view::npos) {
      refuse(fmt::format("expected NAME=NUMBER, but found {}", text::quote(item)));
    }
    const std::string_view constant = text::trim(item.substr(0, sign));
    const auto value = text::parse_integer(item.substr(sign + 1), constant, INT_MIN, INT_MAX);
    code = with_constant(*code, constant, static_cast<int>(value));
  }
  return code;
}

}  // namespace jitccl::custom
