#pragma once

// The selectors that only GEMMs have, and the kernels that a GEMM operation stands for.

#include "tools/cli/selection.hpp"

namespace jitccl::cli {

void add_gemm_options(std::vector<Option>& options, Option::Kind kind);
void read_gemm_selection(const Arguments& arguments, Selection& selection);

GemmShape parse_gemm_shape(std::string_view text);

/// Each combination of --tile, --stages and --cluster, with zeros for those left out.
std::vector<Tiling> tilings_of(const Selection& selection);

/// Every kernel that the selected calls of a GEMM operation can need, those of its collective too.
/// Combinations that the target lacks are passed over, and `refusal` gets the reason for one.
std::vector<WarmItem> expand_gemm(const Selection& selection, const jit::Target& target,
                                  const Operation& op, int world, std::optional<Error>& refusal);

}  // namespace jitccl::cli
