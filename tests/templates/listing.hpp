#pragma once

// Reads the listings of nvdisasm and llvm-objdump into one form, for rules that name no vendor.

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "jit/target.hpp"

namespace jitccl::test {

/// Loads, stores and atomics are those of global memory.
enum class Kind { other, load, store, atomic, release, invalidate, barrier, stack };
/// An ordinary access has no scope.
enum class Scope { none, device_or_less, system };

struct Instruction {
  std::string text;     ///< The opcode and its operands.
  std::string routine;  ///< The called function that it is in, if any.
  Kind kind = Kind::other;
  Scope scope = Scope::none;
  int bytes = 0;                  ///< A thread's, in an access.
  std::string base;               ///< The registers of its address.
  std::string offset;             ///< The constant that is added to them.
  std::vector<std::size_t> next;  ///< The instructions that can follow it.

  [[nodiscard]] bool has(std::string_view part) const {
    return text.find(part) != std::string::npos;
  }
};

/// A kernel, with the functions that it calls.
using Code = std::vector<Instruction>;
using Test = std::function<bool(const Instruction&)>;

/// Each kernel of a module, by name.
std::map<std::string, Code> parse_listing(std::string_view listing, jit::Vendor vendor);

/// What can run after instruction `from`, on any path, before an instruction that is a `stop`.
std::vector<const Instruction*> reachable(const Code& code, std::size_t from, const Test& stop);

}  // namespace jitccl::test
