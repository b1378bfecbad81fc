#include "runtime/multinode/layout.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace jitccl::multinode {

Layout::Layout(std::span<const int> hosts, int most) : slots_(hosts.size()) {
  std::map<int, std::vector<int>> by_host;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    by_host[hosts[rank]].push_back(static_cast<int>(rank));
  }
  int common = 0;
  for (const auto& [host, ranks] : by_host)
    common = std::gcd(common, static_cast<int>(ranks.size()));
  node_size_ = std::min(common, most);
  while (common % node_size_ != 0) --node_size_;

  std::vector<std::vector<int>> nodes;
  for (const auto& [host, ranks] : by_host) {
    for (auto first = ranks.begin(); first != ranks.end(); first += node_size_) {
      nodes.emplace_back(first, first + node_size_);
    }
  }
  std::ranges::sort(nodes);
  for (const auto& node : nodes) ranks_.insert(ranks_.end(), node.begin(), node.end());
  for (int slot = 0; slot < world(); ++slot) slots_[ranks_[slot]] = slot;
}

bool Layout::is_in_order() const { return std::ranges::is_sorted(ranks_); }

}  // namespace jitccl::multinode
