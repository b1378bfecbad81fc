#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace jitccl::jit {

/// Identifies the build of a program or library, with the LLVM libraries that it links, wherever
/// it is installed and without loading it. Empty if the file is not a whole ELF image.
std::optional<std::string> build_id(const std::filesystem::path& file);

}  // namespace jitccl::jit
