#include "runtime/dispatch/custom/declaration.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <jitccl/error.hpp>

#include "jit/text.hpp"
#include "templates/custom_abi.cuh"

namespace jitccl::custom {
namespace {

constexpr std::array kTypes{
    Type{"float", 4, Type::real},           Type{"f32", 4, Type::real},
    Type{"int", 4, Type::signed_integer},   Type{"i32", 4, Type::signed_integer},
    Type{"i64", 8, Type::signed_integer},   Type{"u8", 1, Type::unsigned_integer},
    Type{"u32", 4, Type::unsigned_integer}, Type{"u64", 8, Type::unsigned_integer},
    Type{"bool", 1, Type::truth},           Type{"f16", 2, Type::storage},
    Type{"bf16", 2, Type::storage},
};
constexpr Type kDType{"T", 0, Type::storage};
constexpr std::size_t kMaxFunctionName = 100;

struct Token {
  std::string_view text;  ///< Empty at the end.
  int line;               ///< From zero.
};

bool is_letter(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

/// The length of the comment, literal, word or sign that `rest` starts with.
std::size_t token_length(std::string_view rest) {
  if (rest.starts_with("//")) return std::min(rest.find('\n'), rest.size());
  if (rest.starts_with("/*")) return std::min(rest.find("*/", 2), rest.size() - 2) + 2;
  std::size_t end = 1;
  if (rest.front() == '"' || rest.front() == '\'') {
    while (end < rest.size() && rest[end] != rest.front() && rest[end] != '\n') {
      end += rest[end] == '\\' ? 2 : 1;
    }
    return std::min(end + 1, rest.size());
  }
  // An apostrophe within a word separates digits.
  while (is_letter(rest.front()) && end < rest.size() &&
         (is_letter(rest[end]) || rest[end] == '\'')) {
    ++end;
  }
  return end;
}

std::vector<Token> tokens_of(std::string_view rest) {
  std::vector<Token> tokens;
  int line = 0;
  while (!rest.empty()) {
    const std::string_view text = rest.substr(0, token_length(rest));
    const bool is_comment = text.starts_with("//") || text.starts_with("/*");
    if (!is_comment && std::isspace(static_cast<unsigned char>(text.front())) == 0) {
      tokens.push_back({text, line});
    }
    line += static_cast<int>(std::ranges::count(text, '\n'));
    rest.remove_prefix(text.size());
  }
  tokens.push_back({"", line});
  return tokens;
}

class Reader {
 public:
  Reader(Role role, std::string_view text, const jit::Origin& origin)
      : role_(role), text_(text), origin_(origin), tokens_(tokens_of(text)) {}

  Declaration read() {
    for (at_ = 0; !peek().empty(); ++at_) {
      if (peek() == "#" && tokens_[at_ + 1].text == "include") {
        refuse("there are no headers to include; all the primitives are declared already");
      }
    }
    at_ = 0;
    role_ == Role::epilogue ? lambda_head() : entry_head();
    while (take(",")) parameter();
    expect(")", "after a parameter, which can have no default");
    check_braces();
    return std::move(result_);
  }

 private:
  /// The compiler would blame the lines that follow the text. Conditional code is left to it.
  void check_braces() {
    if (std::ranges::count(tokens_, "#", &Token::text) != 0) return;
    std::vector<std::size_t> open;
    for (at_ = 0; !peek().empty(); ++at_) {
      if (peek() == "{") open.push_back(at_);
      if (peek() != "}") continue;
      if (open.empty()) refuse("this '}' closes nothing");
      open.pop_back();
    }
    if (open.empty()) return;
    at_ = open.back();
    refuse("this '{' is never closed");
  }

  [[nodiscard]] std::string_view peek() const { return tokens_[at_].text; }

  bool take(std::string_view word) {
    if (peek() != word) return false;
    ++at_;
    return true;
  }

  /// Empty if there is none.
  std::string_view take_word() {
    return !peek().empty() && is_letter(peek().front()) ? tokens_[at_++].text : "";
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}:{}: {}", origin_.file,
                            origin_.first_line(text_) + tokens_[at_].line, problem));
  }

  [[noreturn]] void expected(std::string_view what) const {
    refuse(fmt::format("expected {}, but found {}", what,
                       peek().empty() ? "the end" : text::quote(peek())));
  }

  void expect(std::string_view word, std::string_view where) {
    if (!take(word)) expected(fmt::format("'{}' {}", word, where));
  }

  void skip_qualifiers() {
    if (take("[")) {
      for (const char* word : {"[", "maybe_unused", "]", "]"}) {
        expect(word, "in [[maybe_unused]]");
      }
    }
    take("const");
    if (take("jitccl")) {
      for (const char* word : {":", ":"}) expect(word, "after jitccl");
    }
  }

  /// What follows a parameter's type. Returns its name, if it has one.
  std::string_view declarator() {
    take("const");
    take("&");
    return take_word();
  }

  void lambda_head() {
    constexpr std::string_view kForm =
        "in an epilogue, which reads [](float x, i64 i, ...) { ... }";
    for (const char* word : {"[", "]", "("}) expect(word, kForm);
    skip_qualifiers();
    if (!take("f32")) expect("float", kForm);
    declarator();
    expect(",", kForm);
    skip_qualifiers();
    expect("i64", kForm);
    declarator();
    dtype_name_ = kDType.name;
  }

  void entry_head() {
    constexpr std::string_view kForm =
        "in a kernel, which reads template <class T, int World> JITCCL_ENTRY void "
        "name(Ranks<World>& ranks, ...)";
    const auto find_entry = [&](std::size_t from) {
      for (at_ = from; !peek().empty() && peek() != "JITCCL_ENTRY";) ++at_;
      return at_;
    };
    const std::size_t entry = find_entry(0);
    expect("JITCCL_ENTRY", kForm);
    find_entry(entry + 1);
    if (!peek().empty()) refuse("a second JITCCL_ENTRY; mark helpers with JITCCL_DEVICE");

    at_ = entry;
    if (entry == 0 || tokens_[entry - 1].text != ">") expected(fmt::format("'template' {}", kForm));
    while (at_ > 0 && peek() != "template") --at_;
    for (const char* word : {"template", "<"}) expect(word, kForm);
    do template_parameter();
    while (take(","));
    expect(">", "after a template parameter, whose default can only be a decimal number");
    if (std::ranges::count(result_.template_parameters, "World", &TemplateParameter::name) == 0) {
      refuse("the template needs the parameter 'int World'");
    }
    for (const char* word : {"JITCCL_ENTRY", "void"}) expect(word, kForm);
    result_.function = take_word();
    if (result_.function.empty() || result_.function.size() > kMaxFunctionName) {
      refuse(fmt::format("a kernel's name has 1 to {} characters", kMaxFunctionName));
    }
    for (const char* word : {"(", "Ranks", "<", "World", ">", "&"}) expect(word, kForm);
    take_word();
  }

  void template_parameter() {
    const bool is_type = take("class") || take("typename");
    if (!is_type && !take("int")) expected("'class T' for the dtype, or an 'int' parameter");
    if (is_type && !dtype_name_.empty()) refuse("a kernel has one type parameter, the dtype");
    const std::string_view name = take_word();
    if (name.empty()) expected("the parameter's name");
    TemplateParameter parameter{TemplateParameter::constant, std::string(name)};
    if (is_type) {
      parameter.kind = TemplateParameter::dtype;
      dtype_name_ = name;
    } else if (name == "World") {
      parameter.kind = TemplateParameter::world;
    } else if (take("=")) {
      const int sign = take("-") ? -1 : 1;
      int value = 0;
      const auto [end, error] = std::from_chars(peek().begin(), peek().end(), value);
      const bool is_octal = peek().size() > 1 && peek().front() == '0';
      if (error != std::errc() || end != peek().end() || is_octal) expected("a decimal number");
      ++at_;
      parameter.value = sign * value;
    }
    result_.template_parameters.push_back(std::move(parameter));
  }

  const Type* take_type(bool of_elements) {
    skip_qualifiers();
    if (of_elements && !dtype_name_.empty() && take(dtype_name_)) return &kDType;
    std::vector<std::string_view> valid;
    if (of_elements && !dtype_name_.empty()) valid.emplace_back(dtype_name_);
    for (const Type& type : kTypes) {
      if (type.kind == (of_elements ? Type::truth : Type::storage)) continue;
      if (take(type.name)) return &type;
      valid.push_back(type.name);
    }
    if (!of_elements)
      valid.emplace_back(role_ == Role::kernel ? "Tensor, Output, Peers" : "Tensor");
    expected(fmt::format("{} type ({})", of_elements ? "an element" : "a parameter's",
                         fmt::join(valid, ", ")));
  }

  void parameter() {
    auto& all = result_.parameters;
    if (all.size() == kMaxSlots) refuse(fmt::format("the limit is {} arguments", kMaxSlots));
    skip_qualifiers();
    const std::string_view word = peek();
    Parameter parameter{Parameter::scalar};
    if (take("Tensor")) {
      parameter.kind = Parameter::tensor;
    } else if (role_ == Role::kernel && take("Output")) {
      parameter.kind = Parameter::output;
    } else if (role_ == Role::kernel && take("Peers")) {
      parameter.kind = Parameter::peers;
      if (std::ranges::count(all, Parameter::peers, &Parameter::kind) == kMaxPeerBuffers) {
        refuse(fmt::format("the limit is {} parameters of type Peers", kMaxPeerBuffers));
      }
    }
    parameter.declaration = word;
    if (parameter.kind == Parameter::scalar) {
      parameter.type = take_type(false);
    } else {
      expect("<", "and the elements' type");
      parameter.type = take_type(true);
      parameter.declaration += fmt::format("<{}>", tokens_[at_ - 1].text);
      expect(">", "after the elements' type");
    }
    if (peek() == "*") refuse("a parameter cannot be a pointer; use Tensor<TYPE>");
    if (const std::string_view name = declarator(); !name.empty()) {
      parameter.declaration += fmt::format(" {}", name);
    }
    all.push_back(std::move(parameter));
  }

  Role role_;
  std::string_view text_;
  const jit::Origin& origin_;
  std::vector<Token> tokens_;
  std::size_t at_ = 0;
  std::string_view dtype_name_;
  Declaration result_;
};

}  // namespace

Declaration read_declaration(Role role, std::string_view text, const jit::Origin& origin) {
  return Reader(role, text, origin).read();
}

}  // namespace jitccl::custom
