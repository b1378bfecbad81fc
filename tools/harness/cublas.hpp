#pragma once

#include <memory>
#include <vector>

#include "tools/harness/cublas_api.hpp"
#include "tools/harness/ranks.hpp"

namespace jitccl::harness {

/// cuBLASLt's kernel for one product, on a rank's multiprocessors. Its first run may load
/// modules, so no rank's kernel may be waiting then.
class CublasGemm {
 public:
  /// Whether the rank is on an NVIDIA GPU, and the library can be found.
  static bool is_available(const Rank& rank);

  /// fp8 goes to bf16, with block scales of 1 if it `has_blocks`. Without `multiprocessors` it
  /// takes all of the rank's.
  CublasGemm(Rank& rank, GemmShape shape, DType dtype, WeightLayout layout,
             std::optional<int> multiprocessors = {}, bool has_blocks = false);

  /// Collective: times its suggestions on all ranks at once, and keeps the fastest. The first one
  /// can take half as long again on a partition.
  void choose_fastest(const void* input, const void* weight, void* output);
  /// Collective: runs every suggestion once, so that none has a module left to load.
  void warm_up(const void* input, const void* weight, void* output);
  /// Any number picks some suggestion.
  void choose(std::size_t number) { chosen_ = number % suggestions_.size(); }
  void enqueue(const void* input, const void* weight, void* output) const;

 private:
  using Owner = std::shared_ptr<void>;

  Rank& rank_;
  Owner handle_;
  Owner product_;
  std::vector<Owner> layouts_;  ///< The weight, the input and the output have one each.
  std::vector<cublas::Heuristic> suggestions_;
  std::size_t chosen_ = 0;
  Memory workspace_;
  Memory scales_;
};

}  // namespace jitccl::harness
