#pragma once

// Moves messages between pairs of ranks, within a node and across nodes.

#include <memory_resource>

#include "runtime/multinode/multinode.hpp"
#include "runtime/ops/call.hpp"

namespace jitccl {

using multinode::Message;

/// A list that uses the heap only when it is long.
template <class Item>
struct ShortList {
  static constexpr std::size_t kUsualLength = kMaxBatch;

  ShortList() { items.reserve(kUsualLength); }  // NOLINT(*-member-init): the room needs no value.

  alignas(Item) std::array<std::byte, kUsualLength * sizeof(Item)> room;
  std::pmr::monotonic_buffer_resource memory{room.data(), room.size()};
  std::pmr::vector<Item> items{&memory};
};

/// The peer's rank within this node, or kNoRank if it is on another.
int local_rank_of(const Engine& engine, int peer);
/// Throws unless the network joins this rank to `peer`, or that is on this node.
void check_reachable(const Engine& engine, OpName op, int peer);
/// Refuses to load the kernels that send where that could wait for a third thread.
void check_may_load_links(const Engine& engine, OpName op);

/// Enqueues messages with other ranks, so that they progress together. Their peers give the same
/// `mark`. After a failure, only what is received from within the node is poisoned.
void enqueue_messages(Engine& engine, std::span<const Message> messages, u64 mark, Stream stream);

inline Poison output_of(const Engine& engine, const Receive& receive) {
  const std::size_t bytes = byte_count("send_recv_batch", receive.count, receive.dtype);
  return poison_of(engine.topology.family, receive.output, bytes, receive.dtype);
}

}  // namespace jitccl
