#pragma once

#include <memory>
#include <vector>

#include "tools/harness/cublas_api.hpp"
#include "tools/harness/ranks.hpp"

namespace jitccl::harness {

/// cuBLASLt's first choice for one product, on a rank's multiprocessors. Its first run may load
/// modules, so no rank's kernel may be waiting then.
class CublasGemm {
 public:
  /// Whether the rank is on an NVIDIA GPU, and the library can be found.
  static bool is_available(const Rank& rank);

  /// fp8 goes to bf16, with no scales.
  CublasGemm(Rank& rank, GemmShape shape, DType dtype, WeightLayout layout);

  void enqueue(const void* input, const void* weight, void* output) const;

 private:
  using Owner = std::shared_ptr<void>;

  Rank& rank_;
  Owner handle_;
  Owner product_;
  std::vector<Owner> layouts_;  ///< Of the weight, the input and the output.
  cublas::Heuristic chosen_{};
  Memory workspace_;
};

}  // namespace jitccl::harness
