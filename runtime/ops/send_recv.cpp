#include "runtime/dispatch/pieces.hpp"
#include "runtime/engine/fork.hpp"
#include "runtime/ops/links.hpp"

namespace jitccl {
namespace {

/// Counts the call and checks it. Returns the size of its message.
std::size_t begin(Engine& engine, const Call& call) {
  const auto [to, from] = std::get<Link>(call.more);
  check_peers(kSendRecv, to, from, engine.rank(), engine.world());
  count_on_links(engine, {to, from});
  const std::size_t bytes = byte_count(kSendRecv, call.count(), call.dtype);
  if (to != kNoRank) check_buffer(kSendRecv, "input", call.input, bytes, call.dtype);
  if (from != kNoRank) check_buffer(kSendRecv, "output", call.output, bytes, call.dtype);
  if (to != kNoRank && from != kNoRank)
    check_disjoint(kSendRecv, call.input, bytes, call.output, bytes);
  return bytes;
}

/// The sides of a link that lie within the node, by local rank, and those that lead out of it.
std::pair<Link, Link> near_and_far(const Engine& engine, Link link) {
  Link near;
  for (const auto side : {&Link::to, &Link::from}) {
    near.*side = local_rank_of(engine, link.*side);
    if (near.*side != kNoRank) link.*side = kNoRank;
  }
  return {near, link};
}

Outputs outputs(const Engine& engine, const Call& call) {
  if (std::get<Link>(call.more).from == kNoRank) return {};
  return one_output(engine, call, byte_count(kSendRecv, call.count(), call.dtype));
}

void launch(Engine& engine, const Call& call, Link near, std::size_t bytes, Stream stream) {
  const auto [to, from] = near;
  const int rank = engine.group.rank();
  const void* const input = call.input;
  void* const output = call.output;
  const DType dtype = call.dtype;
  const std::array links{to == kNoRank ? nullptr : &engine.workspace.to[to],
                         from == kNoRank ? nullptr : &engine.workspace.from[from]};
  if (to == rank && bytes != 0) engine.device->copy(output, input, bytes, stream);
  if (to == rank || (to == kNoRank && from == kNoRank)) return;
  check_may_load_links(engine, kSendRecv);

  const Channel& either = links[0] != nullptr ? *links[0] : *links[1];
  RegisteredSlice sink = engine.buffers.find(output, bytes);
  Plan chosen =
      plan(kSendRecv, engine.topology,
           {bytes, sink ? BufferKind::registered : BufferKind::plain, call.options.algorithm});
  // No barrier can wait in their place, as each of the two links must go on without the other.
  chosen.blocks = std::clamp(engine.topology.waiting_blocks / 2, 1, chosen.blocks);
  const Kernel& kernel = engine.kernels.get_for_links(chosen.method->algorithm, to, from);
  std::size_t capacity = kUnlimited;
  if (chosen.method->input == Path::mailbox) {
    sink = {};
    capacity = either.mailbox_rows();
  }
  const u64 mark = fingerprint({bytes, static_cast<u64>(dtype), sink.buffer_id, sink.offset});
  const std::array extents{Extent{input, to == kNoRank ? 0 : bytes},
                           Extent{output, from == kNoRank ? 0 : bytes}};

  for_each_piece({1, bytes}, capacity, static_cast<bool>(sink), [&](const Piece& piece) {
    LinkArgs args{};
    int blocks = 0;
    const auto fill_team_args = [&](CollectiveArgs& side, Channel& link) {
      side.bytes = static_cast<u32>(piece.bytes);
      side.sources = link.mailbox;
      side.sinks = link.sinks;
      if (sink && !piece.is_ragged_end) {
        side.sinks = {
            {nullptr, sink.region->window(sink.offset + piece.column).base[link.team.members[1]]}};
      }
      engine.sequencer.fill_team_args(side.team, link, kernel, chosen, mark, stream);
      side.team.first_block = static_cast<u16>(std::exchange(blocks, blocks + chosen.blocks));
    };
    if (links[0] != nullptr) {
      args.send.input = static_cast<const std::byte*>(input) + piece.column;
      fill_team_args(args.send, *links[0]);
    }
    if (links[1] != nullptr) {
      args.receive.output = static_cast<std::byte*>(output) + piece.column;
      if (piece.is_last)
        args.receive.poison[0] = poison_of(engine.topology.family, output, bytes, dtype);
      fill_team_args(args.receive, *links[1]);
    }
    engine.sequencer.launch(kernel, blocks, chosen.threads, args, stream, extents);
  });
}

void within_node(Engine& engine, const Call& call) {
  launch(engine, call, std::get<Link>(call.more), begin(engine, call), call.stream);
}

void over_rails(Engine& engine, const Call& call) {
  multinode::Multinode& nodes = *engine.multinode;
  const std::size_t bytes = begin(engine, call);
  const auto [near, far] = near_and_far(engine, std::get<Link>(call.more));
  if (far.to == kNoRank && far.from == kNoRank) {
    launch(engine, call, near, bytes, call.stream);
    return;
  }
  ShortList<Message> messages;
  if (far.to != kNoRank)
    messages.items.push_back({const_cast<void*>(call.input), bytes, call.dtype, far.to, true});
  if (far.from != kNoRank)
    messages.items.push_back({call.output, bytes, call.dtype, far.from, false});
  for (const Message& message : messages.items) check_reachable(engine, kSendRecv, message.peer);
  nodes.watchdog().follow(call.stream);
  // The two sides must run at once, or a circle of ranks would wait on itself.
  std::optional<Fork> fork;
  if (near.to != kNoRank || near.from != kNoRank) {
    launch(engine, call, near, bytes, fork.emplace(engine, call.stream).side());
  }
  nodes.send_recv(messages.items, 0, call.stream);
  if (fork) fork->join();
  nodes.watchdog().seal(call.stream, outputs(engine, call)[0]);
}

}  // namespace

void count_on_links(Engine& engine, Link link) {
  for (int* const peer : {&link.to, &link.from}) {
    if (*peer < 0 || *peer >= engine.world()) *peer = kNoRank;
  }
  const auto [near, far] = near_and_far(engine, link);
  if (near.to != kNoRank) ++engine.workspace.to[near.to].position;
  if (near.from != kNoRank) ++engine.workspace.from[near.from].position;
  if (engine.multinode) engine.multinode->count_on_links(far.to, far.from);
}

const Implementation ops::kSendRecv{Implementation::two_ranks, no_facts, outputs, within_node,
                                    over_rails};

}  // namespace jitccl
