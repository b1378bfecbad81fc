#include "runtime/ops/links.hpp"

#include <fmt/core.h>

#include "runtime/engine/fork.hpp"

namespace jitccl {
namespace {

/// Both ends of a link must agree on its blocks, so they depend on the topology alone. All links
/// together stay within the blocks that the rank may wait with, if that gives each a block.
int blocks_of_link(const Topology& topology) {
  constexpr int kEnough = 16;
  const int blocks = std::min(topology.max_blocks, topology.waiting_blocks);
  return std::clamp(blocks / (2 * (topology.world - 1)), 1, kEnough);
}

/// The peers are local ranks here.
void launch(Engine& engine, std::span<const Message> messages, u64 mark, Stream stream) {
  const Kernel& kernel = engine.kernels.get_for_batches();
  const Plan grid{.threads = kMaxThreads, .blocks = blocks_of_link(engine.topology)};
  BatchArgs args{};
  std::array<Extent, kMaxBatch> extents{};
  int links = 0;
  u16 count = 0;
  const auto add_link = [&](Channel& channel, int peer, bool is_send) {
    BatchLink link{.staging = channel.sinks.base[1],
                   .bank_packs = channel.sinks.bank_packs,
                   .first_message = count};
    for (const Message& message : messages) {
      if (message.peer != peer || message.is_send != is_send) continue;
      const u64 facts = fingerprint({mark, message.bytes, static_cast<u64>(message.dtype)});
      engine.sequencer.fill_team_args(link.team, channel, kernel, grid, facts, stream);
      args.fingerprints[count] = link.team.fingerprint;
      args.messages[count] =
          poison_of(engine.topology.family, message.data, message.bytes, message.dtype);
      extents.at(count++) = {message.data, message.bytes};
      ++link.messages;
    }
    if (link.messages == 0) return;
    link.team.first_block = static_cast<u16>(links * grid.blocks);
    link.team.uses_pdl = false;  // The grid may take all the room that the rank has.
    args.links[links++] = link;
  };
  for (int peer = 0; peer < engine.topology.world; ++peer) {
    add_link(engine.workspace.to[peer], peer, true);
    add_link(engine.workspace.from[peer], peer, false);
  }
  engine.sequencer.launch(
      {kernel.batch.get(), links * grid.blocks, grid.threads, std::as_bytes(std::span(&args, 1)),
       stream, std::span(extents).first(count)},
      true);
}

/// A message and its turn, which its peer works out alike if their batches match.
struct Scheduled {
  std::pair<int, int> turn;  ///< Its place on its link, and how many ranks ahead the receiver is.
  Message message;
};

void enqueue_together(Engine& engine, std::span<const Scheduled> all, u64 mark, Stream stream) {
  ShortList<Message> near;
  ShortList<Message> far;
  for (auto [turn, message] : all) {
    const int local = local_rank_of(engine, message.peer);
    if (local != kNoRank) message.peer = local;
    (local != kNoRank ? near : far).items.push_back(message);
  }
  if (far.items.empty()) {
    launch(engine, near.items, mark, stream);
    return;
  }
  engine.multinode->watchdog().follow(stream);
  // The two kinds must run at once, or a circle of ranks would wait on itself.
  std::optional<Fork> fork;
  if (!near.items.empty()) launch(engine, near.items, mark, fork.emplace(engine, stream).side());
  engine.multinode->send_recv(far.items, mark, stream);
  if (fork) fork->join();
}

}  // namespace

int local_rank_of(const Engine& engine, int peer) {
  if (!engine.multinode || peer == kNoRank) return peer;
  const multinode::Layout& layout = engine.multinode->layout();
  return layout.node_of(peer) == engine.multinode->node() ? layout.local_rank_of(peer) : kNoRank;
}

void check_reachable(const Engine& engine, OpName op, int peer) {
  if (local_rank_of(engine, peer) != kNoRank || engine.multinode->can_reach(peer)) return;
  throw Error(ErrorCode::unsupported,
              fmt::format("{}: rank {} cannot reach rank {}, since NCCL refuses to join ranks that "
                          "share a GPU. Give each an NCCL_HOSTID of its own",
                          op.name, engine.rank(), peer));
}

void check_may_load_links(const Engine& engine, OpName op) {
  const Topology& topology = engine.topology;
  if (engine.kernels.has_link_kernels() || topology.world <= 2 || !topology.shares_context())
    return;
  refuse(op,
         "more than two ranks that are threads sharing a GPU must all call prepare(Op::send_recv) "
         "first");
}

void enqueue_messages(Engine& engine, std::span<const Message> messages, u64 mark, Stream stream) {
  const int world = engine.world();
  std::array<std::array<int, kMaxJobRanks>, 2> places{};
  ShortList<Scheduled> list;
  for (const Message& message : messages) {
    const int ahead = (message.peer - engine.rank()) * (message.is_send ? 1 : -1);
    const int place = places.at(message.is_send ? 1 : 0).at(message.peer)++;
    list.items.push_back({{place, (ahead + world) % world}, message});
  }
  // A long batch takes several launches. As all ranks go by the turns, and none divides a turn, the
  // first turn that is unfinished anywhere is under way on all its ranks.
  std::ranges::sort(list.items, {}, &Scheduled::turn);
  for (std::span<const Scheduled> rest = list.items; !rest.empty();) {
    std::size_t count = std::min<std::size_t>(rest.size(), kMaxBatch);
    if (count < rest.size() && rest[count].turn == rest[count - 1].turn) --count;
    enqueue_together(engine, rest.first(count), mark, stream);
    rest = rest.subspan(count);
  }
}

}  // namespace jitccl
