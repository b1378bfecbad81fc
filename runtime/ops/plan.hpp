#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "runtime/ops/operation.hpp"

namespace jitccl {

/// What the ranks of a communicator have agreed on.
struct Topology {
  jit::Family family = jit::Family::sm90;
  int world = 1;
  Placement placement = Placement::separate;
  int max_blocks = std::numeric_limits<int>::max();  ///< A rank's share of the multiprocessors.
  bool contended = false;  ///< Ranks share a GPU, with no partition to keep them apart.
  int ranks_in_process = 1;
  RuleTable own_rules{};  ///< If it has any, they replace the built-in ones.
};

struct Request {
  std::size_t bytes = 0;  ///< One rank's input.
  Reach reach = Reach::plain;
  Algorithm algorithm = Algorithm::automatic;
};

struct Plan {
  const Method* method = nullptr;
  int threads = 0;
  int blocks = 0;
  const Rule* rule = nullptr;  ///< The row that gave the launch shape.
};

/// A pure function, so that all ranks decide alike without talking.
Plan plan(const Operation& op, const Topology& topology, const Request& request);
/// Why `plan` decides as it does, as a sentence.
std::string explain(const Operation& op, const Topology& topology, const Request& request);
/// Every algorithm that `plan` can pick unasked, at any size and for any buffers.
std::vector<Algorithm> reachable_algorithms(const Operation& op, const Topology& topology);

}  // namespace jitccl
