#include "runtime/route.hpp"

#include "runtime/custom/binding.hpp"
#include "runtime/engine.hpp"
#include "runtime/ops/collectives.hpp"

namespace jitccl {

int Route::rank() const { return engine_.group.rank(); }
int Route::world() const { return engine_.group.world(); }
Counters Route::counters() { return engine_.kernels.counters(); }

void Route::prepare(Op op, DType dtype, const ReduceOptions& options) {
  if (op == Op::send_recv) {
    engine_.kernels.prepare_links();
    return;
  }
  const auto algorithms = options.algorithm == Algorithm::automatic
                              ? reachable_algorithms(operation(op), engine_.topology)
                              : std::vector{options.algorithm};
  for (const Algorithm algorithm : algorithms) {
    engine_.kernels.get({op, algorithm, dtype, options.reduce, engine_.topology.world},
                        custom::Access::code(options.epilogue));
  }
}

void Route::all_reduce(const void* input, void* output, std::size_t count, DType dtype,
                       const ReduceOptions& options, Stream stream) {
  enqueue_all_reduce(engine_, input, output, count, dtype, options, stream);
}

void Route::exchange(const Operation& op, const void* input, void* output, const Shape& shape,
                     DType dtype, const MoveOptions& options, Stream stream) {
  enqueue_exchange(engine_, op, input, output, shape, dtype, options, stream);
}

void Route::reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                           const ReduceOptions& options, Stream stream) {
  enqueue_reduce_scatter(engine_, input, output, shape, dtype, options, stream);
}

void Route::broadcast(const void* input, void* output, std::size_t count, DType dtype, int root,
                      const MoveOptions& options, Stream stream) {
  enqueue_broadcast(engine_, input, output, count, dtype, root, options, stream);
}

void Route::send_recv(const void* input, int to, void* output, int from, std::size_t count,
                      DType dtype, const MoveOptions& options, Stream stream) {
  enqueue_send_recv(engine_, input, to, output, from, count, dtype, options, stream);
}

void Route::barrier(Stream stream) { enqueue_barrier(engine_, stream); }

void Route::all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens,
                               std::size_t hidden, DType dtype, const RmsNorm& norm,
                               Stream stream) {
  enqueue_all_reduce_rmsnorm(engine_, input, output, tokens, hidden, dtype, norm, stream);
}

}  // namespace jitccl
