// A caller's batch of sends and receives.

#include "runtime/ops/links.hpp"

namespace jitccl {
namespace {

constexpr OpName kName = "send_recv_batch";
/// Tells a batch's messages from those of `send` and `recv`.
constexpr u64 kMark = 1;

/// What is received must overlap nothing else.
void check_apart(std::span<const Message> messages) {
  ShortList<Message> sorted;
  std::ranges::copy_if(messages, std::back_inserter(sorted.items), &Message::bytes);
  const auto start = [](const Message& it) { return reinterpret_cast<std::uintptr_t>(it.data); };
  std::ranges::sort(sorted.items, {}, start);
  std::uintptr_t end_of_any = 0;
  std::uintptr_t end_of_outputs = 0;
  for (const Message& message : sorted.items) {
    if (start(message) < (message.is_send ? end_of_outputs : end_of_any)) {
      refuse(kName, "an output overlaps another message");
    }
    end_of_any = std::max(end_of_any, start(message) + message.bytes);
    if (!message.is_send) end_of_outputs = start(message) + message.bytes;
  }
}

/// The messages of a rank to itself: the sends, and then as many receives.
struct OwnMessages {
  OwnMessages(std::span<const Message> messages, int rank) {
    std::ranges::copy_if(messages, std::back_inserter(list.items),
                         [&](const Message& message) { return message.peer == rank; });
    bool do_pair = list.items.size() % 2 == 0;
    each([&](const Message& send, const Message& receive) {
      do_pair = do_pair && send.is_send && !receive.is_send && send.bytes == receive.bytes &&
                send.dtype == receive.dtype;
    });
    if (do_pair) return;
    refuse(kName, "a rank that sends to itself must receive the same messages in the same batch");
  }

  template <class Work>
  void each(Work work) const {
    const std::size_t pairs = list.items.size() / 2;
    for (std::size_t k = 0; k < pairs; ++k) work(list.items[k], list.items[pairs + k]);
  }

  ShortList<Message> list;
};

void check_and_list(Engine& engine, const Messages& batch, std::pmr::vector<Message>& messages) {
  bool has_near_peer = false;
  const auto add = [&](const void* data, std::size_t count, DType dtype, int peer, bool is_send) {
    check_rank(kName, is_send ? "receiver" : "sender", peer, engine.world());
    check_reachable(engine, kName, peer);
    const std::size_t bytes = byte_count(kName, count, dtype);
    check_buffer(kName, is_send ? "input" : "output", data, bytes, dtype);
    messages.push_back({const_cast<void*>(data), bytes, dtype, peer, is_send});
    has_near_peer |= peer != engine.rank() && local_rank_of(engine, peer) != kNoRank;
  };
  for (const auto& [input, count, dtype, to] : batch.sends) add(input, count, dtype, to, true);
  for (const auto& [output, count, dtype, from] : batch.receives)
    add(output, count, dtype, from, false);
  check_apart(messages);
  if (!has_near_peer) return;
  check_may_load_links(engine, kName);
  // Otherwise each rank loads alone, since meeting one peer would hold up the messages of the
  // others.
  if (engine.topology.shares_context() && engine.topology.world == 2)
    engine.kernels.prepare_links();
  engine.kernels.get_for_batches();
}

void count_refused(Engine& engine, const Messages& batch) {
  for (const Send& send : batch.sends) count_on_links(engine, {.to = send.to});
  for (const Receive& receive : batch.receives) count_on_links(engine, {.from = receive.from});
}

void enqueue_batch(Engine& engine, const Call& call) {
  const auto& batch = std::get<Messages>(call.more);
  ShortList<Message> list;
  std::optional<OwnMessages> own;
  try {
    check_and_list(engine, batch, list.items);
    own.emplace(list.items, engine.rank());
  } catch (const Error&) {
    count_refused(engine, batch);
    throw;
  }
  std::erase_if(list.items, [&](const Message& message) { return message.peer == engine.rank(); });
  enqueue_messages(engine, list.items, kMark, call.stream);
  own->each([&](const Message& send, const Message& receive) {
    if (send.bytes != 0) engine.device->copy(receive.data, send.data, send.bytes, call.stream);
  });
  if (!engine.multinode) return;
  engine.multinode->watchdog().follow(call.stream);
  engine.multinode->watchdog().seal(call.stream);
  for (const Receive& receive : batch.receives) {
    if (local_rank_of(engine, receive.from) != kNoRank) continue;
    engine.multinode->watchdog().seal(call.stream, output_of(engine, receive));
  }
}

/// A batch may have more outputs than this holds, so `submit` finds them itself.
Outputs no_outputs(const Engine& /*engine*/, const Call& /*call*/) { return {}; }

}  // namespace

const Implementation ops::kBatch{Implementation::two_ranks, no_facts, no_outputs, enqueue_batch,
                                 enqueue_batch};

}  // namespace jitccl
