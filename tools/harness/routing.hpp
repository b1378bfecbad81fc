#pragma once

// The routing of a mixture of experts, as every rank can work it out from a seed.

#include "tools/harness/workload.hpp"

namespace jitccl::harness {

/// What one rank receives. The arrays have top_k entries for each slot.
struct Received {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  std::vector<std::int32_t> rows;
  std::vector<std::int32_t> expert_counts;
  std::vector<std::ptrdiff_t> slot_of_row;  ///< It is -1 for padding.
  std::vector<bool> is_filled;              ///< For each slot.
};

class Routing {
 public:
  Routing(const Call& call, int world) : call_(call), world_(world) {}

  [[nodiscard]] MoeShape shape(int rank) const;
  [[nodiscard]] std::size_t slots() const { return world_ * call_.rows; }
  [[nodiscard]] std::size_t experts_of(int rank) const;
  /// Enough for any routing, on any rank.
  [[nodiscard]] std::size_t grouped_rows() const;

  [[nodiscard]] std::vector<std::int32_t> ids(int rank, std::uint64_t seed) const;
  [[nodiscard]] std::vector<float> weights(int rank, std::uint64_t seed) const;
  [[nodiscard]] Received received(int rank, std::uint64_t seed) const;

 private:
  Call call_;
  int world_;
};

/// The weight of term `index` of a rank's sums.
float routing_weight(std::uint64_t seed, int rank, std::size_t index);

}  // namespace jitccl::harness
