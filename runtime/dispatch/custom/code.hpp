#pragma once

// A user's epilogue or kernel template: its text, and what its declaration says.

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/key.hpp"
#include "jit/origin.hpp"

namespace jitccl::custom {

inline constexpr std::size_t kMaxTextBytes = std::size_t{256} << 10;

enum class Role { epilogue, kernel };
std::string_view name(Role role);

/// The type of a scalar, or of a tensor's elements.
struct Type {
  std::string_view name;
  std::size_t bytes;  ///< Zero for the call's dtype.
  enum Kind { real, signed_integer, unsigned_integer, truth, storage } kind;
};

/// One that the caller passes an argument for.
struct Parameter {
  enum Kind { scalar, tensor, output, peers } kind;
  const Type* type;
  std::string declaration;  ///< "Tensor<bf16> bias"
};

struct TemplateParameter {
  enum Kind { dtype, world, constant } kind;
  std::string name;
  std::optional<int> value;  ///< Only a constant has one.
};

struct Declaration {
  std::string function;  ///< Only a kernel has a name.
  std::vector<TemplateParameter> template_parameters;
  std::vector<Parameter> parameters;
};

struct Code : Declaration {
  Role role = Role::epilogue;
  std::string text;  ///< UTF-8, with LF line ends and nothing blank at either end.
  jit::Origin origin;
  cache::Digest digest;  ///< It covers the text and the constants.

  /// "the epilogue at model.cpp:12"
  [[nodiscard]] std::string describe() const;
  /// Throws Error{invalid_argument}. The problem goes on from the description.
  [[noreturn]] void refuse(std::string_view problem) const;
  [[nodiscard]] bool has_dtype() const;
  [[nodiscard]] bool takes_tensors() const;
  /// Lists the constants that have a value: "Batch=4,Root=0".
  [[nodiscard]] std::string constants() const;
};

/// Refers to code, or to none, and compares by content.
struct CodeRef : std::shared_ptr<const Code> {
  bool operator==(const CodeRef& other) const {
    return get() == other.get() || (*this && other && get()->digest == other->digest);
  }
};

// These throw Error{invalid_argument}, with the file and line.
CodeRef make_code(Role role, std::string_view text, jit::Origin origin);
CodeRef read_code(Role role, const std::filesystem::path& file);
/// The name may be in any letter case, unless that is ambiguous.
CodeRef with_constant(const Code& code, std::string_view constant, int value);
/// Takes a list as Code::constants writes it.
CodeRef with_constants(CodeRef code, std::string_view list);

}  // namespace jitccl::custom
