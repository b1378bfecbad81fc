// All-gather and all-to-all, which differ only in what each peer is sent.

#include "runtime/engine/barrier.hpp"
#include "runtime/ops/across_nodes.hpp"
#include "runtime/ops/transfer.hpp"

namespace jitccl {
namespace {

/// An all-to-all cuts its input into a part for each rank, and an all-gather's is one part.
constexpr Split split_of(const Operation& op) {
  return {.input = &op == &kAllToAll, .output = true};
}

Rows own_part(const Operation& op, const Call& call, int world) {
  return part_of(op, call.shape, call.options.dim, split_of(op).input ? world : 1, call.dtype);
}

template <const Operation& Which>
Outputs outputs(const Engine& engine, const Call& call) {
  return one_output(engine, call, own_part(Which, call, engine.world()).total() * engine.world());
}

template <const Operation& Which>
void within_node(Engine& engine, const Call& call) {
  Transfer(engine, Which, call.input, call.output, call.dtype,
           own_part(Which, call, engine.topology.world), split_of(Which))
      .enqueue(call);
}

template <const Operation& Which>
void over_rails(Engine& engine, const Call& call) {
  multinode::Multinode& nodes = *engine.multinode;
  Stream stream = call.stream;
  const Rows part = own_part(Which, call, engine.world());
  check_buffers(Which, call.input, call.output, call.dtype, part, split_of(Which), engine.rank(),
                engine.world());
  across_nodes::begin(engine, Which, call.dtype, call.options, stream);
  const u64 mark = nodes.mark_of(Which, call.dtype, part, 0);
  const auto exchange_in_node = [&](const std::byte* from, std::byte* to, std::size_t bytes) {
    const Shape by_node{static_cast<std::size_t>(nodes.layout().nodes()), bytes};
    within_node<Which>(
        engine, {call.how, from, to, by_node, DType::u8, stream, {.dim = 1}, {}, call.max_blocks});
  };

  const auto gather = [&](const Piece& piece, std::size_t step) {
    std::byte* const own = nodes.stage(1) + nodes.node() * step;
    const auto cross = [&] { nodes.rail().all_gather(own, nodes.stage(1), step, stream); };
    nodes.copy(own, across_nodes::piece_of(call.input, part, piece), piece.bytes, stream);
    enqueue_barrier(engine, stream);
    nodes.along_rail(mark, stream, std::cref(cross));
    exchange_in_node(nodes.stage(1), nodes.stage(0), step);
  };
  // Each rank collects what its node sends to its rail, so a pair of nodes needs one message a
  // rail.
  const auto transpose = [&](const Piece& piece, std::size_t step) {
    const std::size_t bytes = nodes.layout().node_size() * step;
    const auto cross = [&] {
      nodes.all_to_all_on_rail(nodes.stage(1), nodes.stage(0), bytes, stream);
    };
    nodes.rearrange(nodes.stage(0), call.input, part, piece, step, false, stream);
    exchange_in_node(nodes.stage(0), nodes.stage(1), bytes);
    nodes.along_rail(mark, stream, std::cref(cross));
  };
  const auto move = [&](const Piece& piece, std::size_t step) {
    split_of(Which).input ? transpose(piece, step) : gather(piece, step);
    nodes.rearrange(nodes.stage(0), call.output, part, piece, step, true, stream);
  };
  nodes.in_pieces(part, std::cref(move));
  nodes.watchdog().seal(stream, outputs<Which>(engine, call)[0]);
}

template <const Operation& Which>
constexpr Implementation kExchange{Implementation::all_ranks, shape_facts, outputs<Which>,
                                   within_node<Which>, over_rails<Which>};

}  // namespace

const Implementation ops::kAllGather = kExchange<jitccl::kAllGather>;
const Implementation ops::kAllToAll = kExchange<jitccl::kAllToAll>;

}  // namespace jitccl
