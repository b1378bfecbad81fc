#include "runtime/ops/across_nodes.hpp"
#include "runtime/ops/transfer.hpp"

namespace jitccl {
namespace {

Rows own_part(const Call& call, int world) {
  return part_of(kReduceScatter, call.shape, call.options.dim, world, call.dtype);
}

Outputs outputs(const Engine& engine, const Call& call) {
  return one_output(engine, call, own_part(call, engine.world()).total());
}

void within_node(Engine& engine, const Call& call) {
  Transfer(engine, kReduceScatter, call.input, call.output, call.dtype,
           own_part(call, engine.topology.world), {.input = true})
      .enqueue(call);
}

void over_rails(Engine& engine, const Call& call) {
  multinode::Multinode& nodes = *engine.multinode;
  const DType dtype = call.dtype;
  const ReduceOp reduce = call.options.reduce;
  Stream stream = call.stream;
  const Rows part = own_part(call, engine.world());
  check_buffers(kReduceScatter, call.input, call.output, dtype, part, {.input = true},
                engine.rank(), engine.world());
  across_nodes::begin(engine, kReduceScatter, dtype, call.options, stream);
  const auto sum = [&](void* total, u64 mark) {
    using across_nodes::StagedPiece;
    const auto sum_in_node = [&](const StagedPiece& piece) {
      const Shape by_node{static_cast<std::size_t>(nodes.layout().nodes()),
                          nodes.layout().node_size() * piece.step / size_of(dtype)};
      nodes.rearrange(piece.stage[0], call.input, part, piece, false, stream);
      within_node(engine, {call.how,
                           piece.stage[0],
                           piece.stage[1],
                           by_node,
                           dtype,
                           stream,
                           {.reduce = reduce, .dim = 1, .factor = call.options.factor},
                           {},
                           call.max_blocks});
    };
    const auto sum_on_rail = [&](const StagedPiece& piece, Stream on) {
      across_nodes::reduce_scatter_on_rail(engine, piece, piece.stage[0],
                                           piece.step / size_of(dtype), dtype, reduce, on);
    };
    const auto deliver = [&](const StagedPiece& piece) {
      nodes.copy(across_nodes::piece_of(total, part, piece), piece.stage[0], piece.bytes, stream);
    };
    nodes.in_pieces(part, mark, stream,
                    {std::cref(sum_in_node), std::cref(sum_on_rail), std::cref(deliver)});
  };
  across_nodes::finish(engine, kReduceScatter, call, part, std::cref(sum));
}

}  // namespace

const Implementation ops::kReduceScatter{
    Implementation::all_ranks, shape_facts, outputs, within_node, over_rails,
    prepare_collective,        as_it_is};

}  // namespace jitccl
