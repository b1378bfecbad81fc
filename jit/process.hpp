#pragma once

#include <chrono>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace jitccl::jit {

struct ProcessResult {
  bool succeeded = false;
  std::string output;  ///< Standard output and standard error together; at most 256 MiB.
};

/// Runs a program, with no shell and no input. Throws Error{system} if it cannot start, or if it
/// outlasts the deadline, in which case it is killed with its children.
ProcessResult run_process(const std::filesystem::path& program, std::vector<std::string> arguments,
                          std::chrono::milliseconds deadline = std::chrono::minutes(2));

/// Every executable file of these names in these folders, in the order of the names.
std::vector<std::filesystem::path> find_programs(std::span<const std::string> names,
                                                 std::span<const std::filesystem::path> folders);
/// "STEM-22", "STEM-23", ..., "STEM": how an LLVM program that knows every AMD family is named.
std::vector<std::string> llvm_program_names(std::string_view stem);
inline constexpr int kOldestLlvm = 22;

/// "a, b, c", for messages.
std::string list_paths(std::span<const std::filesystem::path> paths);

}  // namespace jitccl::jit
