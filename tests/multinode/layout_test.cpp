#include "runtime/multinode/layout.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>

namespace jitccl::multinode {
namespace {

using Nodes = std::vector<std::vector<int>>;

Nodes nodes_of(const std::vector<int>& hosts, int most = 8) {
  const Layout layout(hosts, most);
  Nodes nodes;
  for (int node = 0; node < layout.nodes(); ++node) {
    nodes.emplace_back(layout.ranks_of(node).begin(), layout.ranks_of(node).end());
  }
  return nodes;
}

TEST_CASE("hosts become nodes, however the ranks were dealt to them") {
  CHECK(nodes_of({0, 0, 0}) == Nodes{{0, 1, 2}});
  CHECK(nodes_of({0, 0, 2, 2}) == Nodes{{0, 1}, {2, 3}});
  CHECK(nodes_of({7, 3, 7, 3}) == Nodes{{0, 2}, {1, 3}});
  CHECK(Layout(std::vector{5, 5, 2, 2}, 8).is_in_order());
  CHECK_FALSE(Layout(std::vector{0, 1, 0, 1}, 8).is_in_order());
}

TEST_CASE("uneven, large or unreachable hosts are cut into equal nodes") {
  CHECK(nodes_of({0, 0, 0, 0, 1, 1}) == Nodes{{0, 1}, {2, 3}, {4, 5}});
  CHECK(nodes_of({0, 0, 1}) == Nodes{{0}, {1}, {2}});
  CHECK(nodes_of(std::vector(12, 0)) == Nodes{{0, 1, 2, 3, 4, 5}, {6, 7, 8, 9, 10, 11}});
  CHECK(nodes_of({0, 0, 0, 0}, 3) == Nodes{{0, 1}, {2, 3}});
}

TEST_CASE("any layout has each rank once, on a node of its own host") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 300; ++round) {
    std::vector<int> hosts;
    const auto factor = 1 + random() % 8;
    for (int host = static_cast<int>(random() % 5); host >= 0; --host) {
      hosts.insert(hosts.end(), factor * (1 + random() % 3), host);
    }
    std::ranges::shuffle(hosts, random);
    const Layout layout(hosts, 8);
    REQUIRE(layout.nodes() * layout.node_size() == std::ssize(hosts));
    CHECK(layout.node_size() >= factor);
    CHECK(layout.node_size() <= 8);
    for (int rank = 0; rank < layout.world(); ++rank) {
      const auto node = layout.ranks_of(layout.node_of(rank));
      CHECK(node[layout.local_rank_of(rank)] == rank);
      CHECK(hosts[node.front()] == hosts[rank]);
    }
  }
}

}  // namespace
}  // namespace jitccl::multinode
