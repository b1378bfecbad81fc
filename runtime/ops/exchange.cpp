// All-gather and all-to-all, which differ only in what each peer is sent.

#include "runtime/engine/barrier.hpp"
#include "runtime/ops/across_nodes.hpp"
#include "runtime/ops/transfer.hpp"

namespace jitccl {
namespace {

/// An all-to-all cuts its input into a part for each rank, and an all-gather's is one part.
Split split_of(const Operation& op) { return {.input = &op == &kAllToAll, .output = true}; }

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

  // In an all-to-all each rank first collects what its node sends to its rail, so a pair of nodes
  // needs one message a rail. An all-gather crosses the rail first.
  const bool transposes = split_of(Which).input;
  using across_nodes::StagedPiece;
  const std::size_t size = nodes.layout().node_size();
  const auto own_of = [&](const StagedPiece& piece) {
    return piece.stage[1] + nodes.node() * piece.step;
  };
  const auto collect = [&](const StagedPiece& piece) {
    if (transposes) {
      nodes.rearrange(piece.stage[0], call.input, part, piece, false, stream);
      exchange_in_node(piece.stage[0], piece.stage[1], size * piece.step);
    } else {
      nodes.copy(own_of(piece), across_nodes::piece_of(call.input, part, piece), piece.bytes,
                 stream);
      enqueue_barrier(engine, stream);
    }
  };
  const auto cross = [&](const StagedPiece& piece, Stream on) {
    transposes ? nodes.all_to_all_on_rail(piece.stage[1], piece.stage[0], size * piece.step, on)
               : nodes.rail().all_gather(own_of(piece), piece.stage[1], piece.step, on);
  };
  const auto deliver = [&](const StagedPiece& piece) {
    if (!transposes) exchange_in_node(piece.stage[1], piece.stage[0], piece.step);
    nodes.rearrange(piece.stage[0], call.output, part, piece, true, stream);
  };
  nodes.in_pieces(part, mark, stream, {std::cref(collect), std::cref(cross), std::cref(deliver)});
  nodes.watchdog().seal(stream, outputs<Which>(engine, call)[0]);
}

template <const Operation& Which>
constexpr Implementation kExchange{
    Implementation::all_ranks, shape_facts,        outputs<Which>, within_node<Which>,
    over_rails<Which>,         prepare_collective, as_it_is};

}  // namespace

const Implementation ops::kAllGather = kExchange<jitccl::kAllGather>;
const Implementation ops::kAllToAll = kExchange<jitccl::kAllToAll>;

}  // namespace jitccl
