#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "runtime/device/links.hpp"
#include "runtime/dispatch/operation.hpp"

namespace jitccl {

inline constexpr std::array kBufferKinds{BufferKind::plain, BufferKind::registered_in_place,
                                         BufferKind::registered};
/// As users spell them.
inline constexpr std::array<std::string_view, 3> kBufferKindNames{"plain", "registered-in-place",
                                                                  "registered"};

constexpr unsigned bit_of(BufferKind buffer_kind) {
  return 1U << static_cast<unsigned>(buffer_kind);
}
inline constexpr unsigned kAnyBufferKind = (1U << kBufferKinds.size()) - 1;

/// An algorithm and its launch shape, which for a GEMM is its tiling.
struct Choice {
  Algorithm algorithm = Algorithm::automatic;
  int threads = 0;
  int max_blocks = 0;
  Tiling tiling{};

  bool operator==(const Choice&) const = default;
};

/// A GEMM's shape, apart from its rows. Those stand wherever other operations have their bytes.
struct Product {
  std::size_t n = 0;
  std::size_t k = 0;
  bool fp8 = false;

  bool operator==(const Product&) const = default;
};

/// A row that comes before the built-in ones. It has a lower bound too, and names its kinds of
/// buffers exactly, so that it can leave to them whatever was not measured.
struct TunedRule : Rule {
  TunedRule() = default;
  explicit TunedRule(const Rule& rule) : Rule(rule) {}
  /// A row that admits every call.
  explicit TunedRule(const Choice& choice, const Product& of = {})
      : Rule{std::numeric_limits<int>::max(), kAnySize, choice.algorithm, choice.threads,
             choice.max_blocks},
        product(of),
        tiling(choice.tiling) {}

  [[nodiscard]] Choice choice() const { return {algorithm, threads, max_blocks, tiling}; }

  std::size_t min_bytes = 0;
  unsigned buffer_kinds = kAnyBufferKind;
  int line = 0;  ///< In the tuning file.
  Product product{};
  Tiling tiling{};
};

using TunedRules = std::map<const Operation*, std::vector<TunedRule>>;

/// What the ranks of a communicator have agreed on.
struct Topology {
  jit::Family family = jit::Family::sm90;
  int world = 1;
  Placement placement = Placement::separate;
  int max_blocks = std::numeric_limits<int>::max();  ///< A rank's share of the multiprocessors.
  bool contended = false;  ///< Ranks share a GPU, with no partition to keep them apart.
  /// The most blocks with which a rank may wait for a peer that is still in earlier kernels. It is
  /// lower than `max_blocks` where those kernels need the same multiprocessors.
  int waiting_blocks = std::numeric_limits<int>::max();
  int ranks_in_process = 1;
  TunedRules tuned_rules;        ///< A call that none of them admits goes to the built-in ones.
  std::string tuning_file;       ///< Where they come from.
  std::size_t shared_bytes = 0;  ///< The most that a block can have; zero for the family's usual.
  bool has_fp8_gemm = true;
  std::size_t mailbox_rows = kUnlimited;
  bool shares_captured_buffers = true;  ///< The tuner turns it off, to time plain ones in a graph.
  LinkKind link = LinkKind::unknown;    ///< The slowest that joins two of the GPUs.
  bool has_links = false;               ///< The ranks have several GPUs, and those are real.
  /// `prepare` makes the tuned rules, and they hold only for the kernels that it has loaded.
  bool tunes_itself = false;

  /// Takes on the limits of one processor.
  void fit(const jit::Target& target) {
    shared_bytes = target.shared_bytes();
    has_fp8_gemm = target.capabilities().has_fp8_gemm;
  }
  /// Where the links are unknown, this gives the kind that the vendor's servers have.
  [[nodiscard]] LinkKind likely_link() const {
    if (link != LinkKind::unknown) return link;
    return vendor(family) == jit::Vendor::amd ? LinkKind::xgmi : LinkKind::nvswitch;
  }
  [[nodiscard]] bool is_on_pcie() const { return link >= LinkKind::pcie_switch; }
  /// Each pair of GPUs has links of its own, so a rank has to use all its peers at once.
  [[nodiscard]] bool is_mesh() const {
    return placement == Placement::separate &&
           (likely_link() == LinkKind::nvlink || likely_link() == LinkKind::xgmi);
  }

  /// Then loading a kernel waits for those of other ranks, which may be waiting for this one.
  [[nodiscard]] bool shares_context() const {
    return placement == Placement::shared && ranks_in_process > 1;
  }
};

struct Request {
  std::size_t bytes = 0;  ///< One rank's input.
  BufferKind buffer_kind = BufferKind::plain;
  Algorithm algorithm = Algorithm::automatic;
  Product product{};
  Tiling tiling{};
  WeightLayout layout = WeightLayout::nk;
  bool has_weight_blocks = false;  ///< The weight has block scales.
  bool is_gated = false;
  std::size_t shard_rows = 0;  ///< Zero stands for as few as will do.
  bool skips_tuned_rules = false;

  [[nodiscard]] std::size_t rows_of_a_shard(int world) const {
    return shard_rows != 0 ? shard_rows : (bytes + world - 1) / world;
  }

  bool operator==(const Request&) const = default;
};

struct Plan {
  const AlgorithmRow* method = nullptr;
  int threads = 0;
  int blocks = 0;
  const Rule* rule = nullptr;  ///< The row that gave the launch shape.
  int line = 0;                ///< Its line in the tuning file; zero for a built-in row.
  // A GEMM has these in place of a row and a number of threads.
  Tiling tiling{};
  int band = 0;
  // How much of a tile each block uses, so that the tiles fill the multiprocessors.
  int tile_rows = 0;
  int tile_columns = 0;

  [[nodiscard]] Choice choice() const {
    if (rule == nullptr) return {.algorithm = method->algorithm, .tiling = tiling};
    return {method->algorithm, rule->threads, rule->max_blocks};
  }
};

std::span<const TunedRule> tuned_rules(const Operation& op, const Topology& topology);

/// A pure function, so that all ranks decide alike without talking.
inline Plan plan(const Operation& op, const Topology& topology, const Request& request) {
  return op.dispatcher->plan(op, topology, request);
}
/// Why `plan` decides as it does, as a sentence.
inline std::string explain(const Operation& op, const Topology& topology, const Request& request) {
  return op.dispatcher->explain(op, topology, request);
}
/// What the tuner may try. For a collective that is each algorithm, with no launch shape yet.
inline std::vector<Choice> candidates(const Operation& op, const Topology& topology, bool fp8) {
  return op.dispatcher->candidates(op, topology, fp8);
}
/// Whether a collective of this dtype can end in an epilogue.
bool takes_epilogue(const Operation& op, DType dtype);
/// Whether the collective would reach its peers' buffers at this size, if they were registered.
bool gains_from_sharing(const Operation& op, const Topology& topology, Request request);
/// Every algorithm of a collective that `plan` can pick unasked, at any size and for any buffers,
/// and their stand-ins.
std::vector<Algorithm> reachable_algorithms(const Operation& op, const Topology& topology);

}  // namespace jitccl
