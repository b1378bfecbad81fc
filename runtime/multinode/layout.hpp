#pragma once

#include <span>
#include <vector>

namespace jitccl::multinode {

/// Divides a job's ranks into nodes of one size, each within a host. A local rank is an index
/// within a node. The ranks that have one local rank form a rail, and only rails cross the network.
class Layout {
 public:
  /// `hosts` has, by rank, any number that stands for its host. Nodes get the largest size up to
  /// `most` that divides every host's ranks, and are in the order of their first ranks.
  Layout(std::span<const int> hosts, int most);

  [[nodiscard]] int world() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] int node_size() const { return node_size_; }
  [[nodiscard]] int nodes() const { return world() / node_size_; }
  [[nodiscard]] int node_of(int rank) const { return slots_[rank] / node_size_; }
  [[nodiscard]] int local_rank_of(int rank) const { return slots_[rank] % node_size_; }
  /// All ranks, node after node.
  [[nodiscard]] std::span<const int> ranks() const { return ranks_; }
  [[nodiscard]] std::span<const int> ranks_of(int node) const {
    return ranks().subspan(static_cast<std::size_t>(node) * node_size_, node_size_);
  }
  /// Whether `ranks` simply counts up.
  [[nodiscard]] bool is_in_order() const;

 private:
  int node_size_ = 0;
  std::vector<int> ranks_;
  std::vector<int> slots_;  ///< The inverse.
};

}  // namespace jitccl::multinode
