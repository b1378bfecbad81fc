#pragma once

// The options by which `warm` and `show` take a user's epilogue or kernel template.

#include "tools/cli/selection.hpp"

namespace jitccl::cli {

void add_code_options(std::vector<Option>& options);
/// None if the options name no file.
custom::CodeRef read_users_code(const Arguments& arguments);
/// The selected kernels that can hold this code.
std::vector<WarmItem> expand(Selection selection, const custom::CodeRef& code);

}  // namespace jitccl::cli
