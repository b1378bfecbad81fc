#pragma once

// What must hold of each parser, whatever its input. libFuzzer and the mutation test both use this.

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::fuzz {

struct Parser {
  std::string_view name;
  /// Whether the input was accepted. It throws only if a property is broken; an exception of the
  /// parser's that is not an Error is such a case.
  bool (*check)(std::string_view input);
  /// Inputs that are accepted, to start from.
  std::vector<std::string> (*seeds)();
};

std::span<const Parser> parsers();

}  // namespace jitccl::fuzz
