#pragma once

#include "runtime/dispatch/pieces.hpp"
#include "runtime/multinode/network_watchdog.hpp"

namespace jitccl::multinode {

/// A send or a receive.
struct Message {
  void* data;
  std::size_t bytes;
  DType dtype;
  int peer;
  bool is_send;
};

/// A piece of a message, with its staging memory.
struct StagedPiece : Piece {
  std::size_t step;  ///< Its bytes, rounded up to whole packs.
  std::array<std::byte*, 2> stage;
};

/// The first and the last are within the node, on the call's stream.
struct PieceSteps {
  std::function<void(const StagedPiece&)> before;
  std::function<void(const StagedPiece&, Stream)> on_rail;
  std::function<void(const StagedPiece&)> after;
};

/// What a rank of a communicator with several nodes has beside its node's engine, and the steps
/// from which operations make their forms across nodes. A rail joins the ranks that have one local
/// rank, so each rank carries only its share of what crosses the network. Messages go through
/// staging memory in pieces.
class Multinode {
 public:
  struct Parts {
    Layout layout;
    int rank;
    std::unique_ptr<Network> rail;  ///< Its members are the nodes.
    /// For sends between rails. Null where there is one rail, or the network cannot join all ranks.
    std::unique_ptr<Network> everyone;
    /// A communicator of this rank alone, whose kernels finish a sum: an epilogue, or the norm.
    std::unique_ptr<Engine> local;
    OpenNetwork open_network;  ///< For the communicators that are split from this one.
  };

  /// Collective within the node.
  Multinode(Engine& engine, Parts parts);
  Multinode(const Multinode&) = delete;
  Multinode& operator=(const Multinode&) = delete;
  ~Multinode();

  [[nodiscard]] const Layout& layout() const { return parts_.layout; }
  [[nodiscard]] int node() const { return node_; }
  [[nodiscard]] Network& rail() const { return *parts_.rail; }
  [[nodiscard]] Engine& local() const { return *parts_.local; }
  [[nodiscard]] const OpenNetwork& open_network() const { return parts_.open_network; }
  [[nodiscard]] NetworkWatchdog& watchdog() { return watchdog_; }
  /// The size of each of a piece's two staging buffers.
  [[nodiscard]] std::size_t stage_bytes() const { return staging_[0].size() / 2; }

  /// Collective: proves that the rails work.
  void test_rails();
  /// For a collective that is refused because the communicator has failed. Ranks that cannot read
  /// this node's status board may be waiting in that call.
  void pass_on_failure(Stream stream);
  /// Runs `load` at the first call with this `key`, so that no node times out while another
  /// compiles.
  void load_once(std::uint64_t key, Stream stream, const std::function<void()>& load);
  /// Has `load_once` throw LoadDeferred for a new key.
  void defer_loads(bool defers) { defers_loads_ = defers; }

  /// The fingerprint of the call that is under way, for `along_rail`.
  [[nodiscard]] u64 mark_of(const Operation& op, DType dtype, Rows part, u64 detail) const;
  /// Compares `mark` with the other nodes', and enqueues `work`, if any, which uses the rail.
  void along_rail(u64 mark, Stream stream, const std::function<void()>& work,
                  bool is_patient = false);
  /// For the `work` of `along_rail`: `bytes` go to each node.
  void all_to_all_on_rail(const std::byte* input, std::byte* output, std::size_t bytes,
                          Stream stream);

  /// Counts a send and a receive, even if they will be refused. Either rank may be kNoRank.
  void count_on_links(int to, int from);
  /// Up to kMaxBatch messages with other nodes, which progress together. Their peers give the same
  /// `mark`.
  void send_recv(std::span<const Message> messages, u64 mark, Stream stream);
  /// Whether the network joins this rank to that one, which is on another node.
  [[nodiscard]] bool can_reach(int peer) const {
    return parts_.everyone || layout_.local_rank_of(peer) == local_rank_;
  }

  /// Takes each piece of up to `packs` through the steps. While one is on the rail, the node works
  /// on those before and after it. `mark` is as for `along_rail`.
  void in_pieces(Rows part, std::size_t packs, u64 mark, Stream stream, const PieceSteps& steps);
  /// For pieces of which the staging buffers hold one for each rank.
  void in_pieces(Rows part, u64 mark, Stream stream, const PieceSteps& steps) {
    in_pieces(part, stage_bytes() / layout_.world() / kPackBytes, mark, stream, steps);
  }
  /// Copies a piece of every part of a caller's buffer to staging memory, node after node, or back.
  void rearrange(std::byte* staged, const void* whole, Rows part, const StagedPiece& piece,
                 bool is_back, Stream stream) const;
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const;

 private:
  Engine& engine_;
  Parts parts_;
  const Layout& layout_;
  int node_;
  int local_rank_;
  std::array<Buffer, 2> staging_;
  std::unique_ptr<Queue> rail_queue_;
  NetworkWatchdog watchdog_;
  std::vector<Network::Message> headers_out_;
  std::vector<Network::Message> headers_in_;
  // The next two are members so that a warm call allocates nothing.
  std::vector<Network::Message> sends_;
  std::vector<Network::Message> receives_;
  std::vector<u64> loaded_;
  // The next two count the calls so far, by peer.
  std::vector<u64> sent_;
  std::vector<u64> received_;
  bool has_passed_on_ = false;
  bool defers_loads_ = false;
};

}  // namespace jitccl::multinode
