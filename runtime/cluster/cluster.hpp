#pragma once

#include "runtime/cluster/sentry.hpp"
#include "runtime/ops/transfer.hpp"

namespace jitccl::cluster {

/// The route of a communicator with several nodes. A collective has a step within each node, on
/// jitccl's kernels, and one along the rails, on the network; so each rank carries only its share
/// of what crosses it. Messages go through two staging buffers in pieces.
class Cluster final : public Route {
 public:
  struct Parts {
    Layout layout;
    int rank;
    std::unique_ptr<Network> rail;  ///< Its members are the nodes.
    /// For sends between rails. Null where there is one rail, or the network cannot join all ranks.
    std::unique_ptr<Network> everyone;
    /// A communicator of this rank alone, whose kernels finish a sum: an epilogue, or the norm.
    std::unique_ptr<Engine> lone;
  };

  /// Collective within the node.
  Cluster(Engine& engine, Parts parts);
  ~Cluster() override;

  /// Collective: proves that the rails work.
  void greet();

  [[nodiscard]] int rank() const override { return parts_.rank; }
  [[nodiscard]] int world() const override { return layout_.world(); }
  void pass_on_failure(Stream stream) override;
  [[nodiscard]] Counters counters() override;
  void prepare(Op op, DType dtype, const ReduceOptions& options) override;
  void load_once(std::uint64_t key, Stream stream, const std::function<void()>& load) override;

  void all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                  const ReduceOptions& options, Stream stream) override;
  void exchange(const Operation& op, const void* input, void* output, const Shape& shape,
                DType dtype, const MoveOptions& options, Stream stream) override;
  void reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                      const ReduceOptions& options, Stream stream) override;
  void broadcast(const void* input, void* output, std::size_t count, DType dtype, int root,
                 const MoveOptions& options, Stream stream) override;
  void send_recv(const void* input, int to, void* output, int from, std::size_t count, DType dtype,
                 const MoveOptions& options, Stream stream) override;
  void barrier(Stream stream) override;
  void all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens, std::size_t hidden,
                          DType dtype, const RmsNorm& norm, Stream stream) override;

 private:
  using Sum = std::function<void(void* output, u64 mark)>;

  /// Checks the options, loads the kernels, and has the stream follow the earlier calls.
  void begin(const Operation& op, DType dtype, const ReduceOptions& options, Stream stream);
  [[nodiscard]] u64 mark_of(const Operation& op, DType dtype, Rows part, u64 detail) const;
  /// Enqueues `work`, if any, on the rail.
  void along_rail(u64 mark, Stream stream, const std::function<void()>& work,
                  bool is_patient = false);
  void trade_with(const void* input, int to, void* output, int from, std::size_t bytes, DType dtype,
                  Stream stream);

  /// Whether NCCL would reduce otherwise than a node does.
  static bool needs_own_reduction(DType dtype, ReduceOp reduce);
  /// As the rail's reduce_scatter of `count` elements a node, for such a reduction. It uses
  /// `inbox`, which has the size of `input`, and `output` may lie in either.
  void reduce_scatter_exactly(const std::byte* input, std::byte* inbox, std::byte* output,
                              std::size_t count, DType dtype, ReduceOp reduce, Stream stream);
  /// `bytes` go to each node.
  void all_to_all_on_rail(const std::byte* input, std::byte* output, std::size_t bytes,
                          Stream stream);
  [[nodiscard]] Poison poison(void* output, std::size_t bytes, DType dtype) const {
    return poison_of(engine_.topology.family, output, bytes, dtype);
  }
  void sum_to_all(const void* input, void* output, std::size_t bytes, DType dtype, ReduceOp reduce,
                  u64 mark, Stream stream);
  /// For a sum that a kernel of the lone communicator will read.
  void* room_for_sum(const Operation& op, std::size_t bytes, Stream stream) const;
  /// Has `sum` make the result, and applies the epilogue to it.
  void finish(const Operation& op, Rows part, void* result, DType dtype,
              const ReduceOptions& options, Stream stream, const Sum& sum);
  /// Calls `move(piece, step)`, where a piece of each rank's part takes `step` bytes of staging.
  void in_pieces(Rows part, const std::function<void(const Piece&, std::size_t step)>& move) const;
  /// Copies a piece of every part of a caller's buffer to staging memory, node after node, or back.
  void rearrange(std::byte* staged, const void* whole, Rows part, const Piece& piece,
                 std::size_t step, bool is_back, Stream stream) const;
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const;
  [[nodiscard]] std::byte* stage(int which) const {
    return static_cast<std::byte*>(staging_.at(which).data());
  }

  Parts parts_;
  const Layout& layout_;
  int node_;
  int place_;
  std::array<Buffer, 2> staging_;
  Sentry sentry_;
  std::vector<Network::Leg> marks_out_;
  std::vector<Network::Leg> marks_in_;
  std::vector<Network::Leg> sends_;  ///< These two keep their room from call to call.
  std::vector<Network::Leg> receives_;
  std::vector<u64> loaded_;
  std::vector<u64> sent_;  ///< Calls so far, by peer, as is the next.
  std::vector<u64> received_;
  bool has_passed_on_ = false;
};

}  // namespace jitccl::cluster
