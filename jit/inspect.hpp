#pragma once

// What a compiled kernel shows of itself.

#include <string>
#include <string_view>

#include "jit/jit.hpp"

namespace jitccl::jit {

/// Runs nvdisasm or llvm-objdump. Throws Error{not_found}, naming the tool, if it is missing.
std::string disassemble(std::string_view image, const Target& target, const Toolchain& toolchain);

// Each reads the figures of one entry point, of however many the module has.
Resources resources_from_ptxas_log(std::string_view log, const std::string& kernel);
Resources resources_from_code_object(std::string_view image, const std::string& kernel);

std::string describe(const Resources& resources, Vendor vendor);

}  // namespace jitccl::jit
