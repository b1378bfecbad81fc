#pragma once

#include "runtime/tuning/profile.hpp"

namespace jitccl::tuning {

/// What was found for some sizes of one operation, on one kind of buffers.
struct Finding {
  BufferKind buffer_kind = BufferKind::plain;
  std::size_t min_bytes = 0;
  std::size_t max_bytes = kAnySize;
  std::optional<Choice> choice;  ///< Empty where the built-in rules do best.
  Product product{};             ///< Only a GEMM has one. Its buffers count as plain.
};

/// A tuning file's text with the findings in place of what it said of their calls. Neighbours with
/// the same choice become one rule. All text outside the operation's list of rules stays as it is.
/// Throws as `parse_tuning` does.
std::string merge(std::string_view bytes, std::string_view source, const Machine& machine,
                  const Operation& op, std::span<const Finding> findings);

}  // namespace jitccl::tuning
