#pragma once

#include <cstdint>
#include <functional>
#include <jitccl/communicator.hpp>

namespace jitccl {

struct Operation;

/// The way by which a communicator's collectives reach its ranks. This one stays within a node,
/// and cluster/ has the one across nodes.
class Route {
 public:
  explicit Route(Engine& engine) : engine_(engine) {}
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  virtual ~Route() = default;

  [[nodiscard]] virtual int rank() const;
  [[nodiscard]] virtual int world() const;
  [[nodiscard]] bool spans_nodes() const { return world() != Route::world(); }
  /// For a collective that is refused because the communicator has failed. Ranks that cannot read
  /// this node's status board may be waiting in that call.
  virtual void pass_on_failure(Stream /*stream*/) {}
  [[nodiscard]] virtual Counters counters();

  virtual void prepare(Op op, DType dtype, const ReduceOptions& options);
  /// Across nodes, runs `load` at the first call with this `key`, so that no node times out while
  /// another compiles. Within one the ranks load each kernel together, and this does nothing.
  virtual void load_once(std::uint64_t /*key*/, Stream /*stream*/,
                         const std::function<void()>& /*load*/) {}

  virtual void all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                          const ReduceOptions& options, Stream stream);
  /// All-gather or all-to-all.
  virtual void exchange(const Operation& op, const void* input, void* output, const Shape& shape,
                        DType dtype, const MoveOptions& options, Stream stream);
  virtual void reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                              const ReduceOptions& options, Stream stream);
  virtual void broadcast(const void* input, void* output, std::size_t count, DType dtype, int root,
                         const MoveOptions& options, Stream stream);
  virtual void send_recv(const void* input, int to, void* output, int from, std::size_t count,
                         DType dtype, const MoveOptions& options, Stream stream);
  virtual void barrier(Stream stream);
  virtual void all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens,
                                  std::size_t hidden, DType dtype, const RmsNorm& norm,
                                  Stream stream);

 protected:
  Engine& engine_;
};

}  // namespace jitccl
