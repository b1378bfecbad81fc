#pragma once

#include "arch/amd_bf16.cuh"
#include "arch/cdna.cuh"

namespace jitccl {

inline constexpr bool kFp8IsFnuz = false;

}  // namespace jitccl
