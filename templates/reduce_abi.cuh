#pragma once

// What the host and the kernels of a pre-multiplied sum both read.

#include "abi.cuh"

namespace jitccl {

struct PremulArgs : CollectiveArgs {
  double wide_factor;  ///< For f64.
  float factor;
};

}  // namespace jitccl
