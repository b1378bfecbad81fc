#pragma once

#include <optional>

#include "tools/harness/timing.hpp"

namespace jitccl::harness {

/// How many GEMMs a benchmark puts in a graph.
int repeats_for(GemmShape shape, int world);

/// The baselines are empty without cuBLASLt.
struct GemmMeasurement : Measurement {
  std::optional<double> cublas_us;   ///< Every rank runs only cuBLASLt's GEMM.
  std::optional<double> unfused_us;  ///< That, and jitccl's collective on registered memory.
};

/// Collective: times a GEMM operation in turns with its baselines, as long runs lower the clock.
GemmMeasurement measure_gemm(Rank& rank, const Call& call);

}  // namespace jitccl::harness
