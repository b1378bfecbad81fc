// Splits a communicator. A part within one node only needs a name to meet under, so it is set up
// at its first use. One that spans nodes needs the parent's network for that, and is set up at
// once.

#include <fmt/core.h>

#include <cstring>

#include "runtime/api/deferred.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/multinode/assembly.hpp"
#include "runtime/multinode/multinode.hpp"
#include "runtime/ops/call.hpp"

namespace jitccl {
namespace {

/// Collective: every rank's bytes, joined in rank order. All give the same number.
std::string gather_on_hosts(Engine& engine, std::string_view mine) {
  std::string all;
  if (!engine.multinode) {
    const auto own = [&] { return bootstrap::Message{std::string(mine)}; };
    for (const auto& message : engine.group.gather("split", own)) all += message.bytes;
    return all;
  }
  all.resize(mine.size() * engine.world());
  const Buffer buffer = engine.buffers.allocate(all.size());
  std::byte* const own = static_cast<std::byte*>(buffer.data()) + engine.rank() * mine.size();
  Stream stream = engine.stream_after_all();
  engine.device->copy(own, mine.data(), mine.size(), stream);
  submit(engine, {ops::kAllGather, own, buffer.data(), mine.size(), DType::u8, stream});
  engine.device->synchronize(stream);
  engine.device->copy(all.data(), buffer.data(), all.size(), stream);
  engine.device->synchronize(stream);
  engine.check();
  return all;
}

template <class Value>
std::vector<Value> gather_values(Engine& engine, const Value& mine) {
  const std::string bytes = gather_on_hosts(engine, bootstrap::encode(mine).bytes);
  std::vector<Value> all(engine.world());
  std::memcpy(all.data(), bytes.data(), bytes.size());
  return all;
}

/// One round in which each rank either gathers `mine` with the others of its part, or has nothing
/// more to say. Returns every rank's bytes, padded alike, and nothing once all have finished.
std::string relay(Engine& engine, std::string mine) {
  mine.resize(std::ranges::max(gather_values(engine, mine.size())));
  return mine.empty() ? mine : gather_on_hosts(engine, mine);
}

struct Wish {
  int color;
  int key;
  int node;
  std::array<char, 100> group;  ///< A part meets under the name that its first rank gives.
};

/// The parent's ranks that have this color, in their new order.
std::vector<int> members_of(const std::vector<Wish>& wishes, int color) {
  std::vector<int> members;
  for (int rank = 0; rank < std::ssize(wishes); ++rank) {
    if (wishes[rank].color == color && color != kNoColor) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank].key; });
  return members;
}

bool spans_nodes(const std::vector<Wish>& wishes, const Wish& one) {
  return one.color != kNoColor && std::ranges::any_of(wishes, [&](const Wish& other) {
           return other.color == one.color && other.node != one.node;
         });
}

std::shared_ptr<Device> open_again(const Device& device, const Settings& settings) {
  const BackendChoice choice = choose_backend(settings.device, settings);
  return choice.backend->open({choice.family, device.info().index});
}

/// The parts need different numbers of rounds, and every rank of the parent takes part in all.
std::shared_ptr<Engine> set_up_across_nodes(Engine& parent, std::span<const int> members, int rank,
                                            Settings settings) {
  const auto all_gather = [&](const void* mine, void* all, std::size_t bytes) {
    const std::string everyone = relay(parent, {static_cast<const char*>(mine), bytes});
    for (const int member : members) {
      const std::size_t start = everyone.size() / parent.world() * member;
      all = std::copy_n(&everyone[start], bytes, static_cast<char*>(all));
    }
  };
  settings.node = std::to_string(parent.multinode->node());
  const multinode::Sources sources{[&](int) { return open_again(*parent.device, settings); },
                                   parent.multinode->open_network()};
  std::shared_ptr<Engine> engine;
  std::exception_ptr failure;
  try {
    if (!members.empty()) {
      engine = multinode::assemble(rank, static_cast<int>(members.size()), all_gather, settings,
                                   sources);
    }
  } catch (const Error&) {
    failure = std::current_exception();
  }
  while (!relay(parent, {}).empty()) {
  }
  if (failure) std::rethrow_exception(failure);
  return engine;
}

}  // namespace

std::optional<Communicator> Communicator::split(int color, int key) {
  Engine& parent = engine();
  const auto call = parent.begin();
  Wish mine{color, key, parent.multinode ? parent.multinode->node() : 0, {}};
  bootstrap::unique_group().copy(mine.group.data(), mine.group.size() - 1);
  const std::vector<Wish> wishes = gather_values(parent, mine);
  for (int rank = 0; rank < std::ssize(wishes); ++rank) {
    if (wishes[rank].color >= kNoColor) continue;
    throw Error(
        ErrorCode::invalid_argument,
        fmt::format("split: rank {} gives the color {}. Valid values: 0 or more, or -1 for none",
                    rank, wishes[rank].color),
        rank);
  }
  const std::vector<int> members = members_of(wishes, color);
  const auto rank = static_cast<int>(std::ranges::find(members, parent.rank()) - members.begin());
  Settings settings = parent.settings;
  // NVSHMEM's ranks are the parent's, and it has no heap for only some of them.
  const Transport transport = parent.workspace.transport;
  settings.transport = transport == Transport::nvshmem ? Transport::ipc : transport;

  if (std::ranges::any_of(wishes, [&](const Wish& one) { return spans_nodes(wishes, one); })) {
    const auto ranks = spans_nodes(wishes, mine) ? std::span(members) : std::span<const int>();
    if (auto made = set_up_across_nodes(parent, ranks, rank, settings)) {
      return Communicator(std::move(made));
    }
  }
  if (members.empty()) return {};
  Communicator part(nullptr);
  part.deferred_ = std::make_shared<Deferred>();
  part.deferred_->membership = {wishes[members.front()].group.data(), rank,
                                static_cast<int>(members.size()), rank};
  part.deferred_->settings = std::move(settings);
  part.deferred_->parents_device = parent.device;
  return part;
}

Engine& Communicator::Deferred::engine() {
  if (Engine* const engine = ready) return *engine;
  if (!birthplace.is_here()) Engine::refuse_call_from_child();
  std::call_once(setting_up, [&] {
    try {
      made = std::make_shared<Engine>(membership, settings,
                                      [&] { return open_again(*parents_device, settings); });
      ready = made.get();
      if (is_aborted) made->abort();
    } catch (const Error& error) {
      failure = error;
      has_failed = true;
    }
  });
  if (failure) throw Error(*failure);
  return *made;
}

void Communicator::Deferred::abort() {
  is_aborted = true;
  if (Engine* const engine = ready) engine->abort();
}

void Communicator::Deferred::check() const {
  if (Engine* const engine = ready) {
    engine->check();
  } else if (has_failed) {
    throw Error(*failure);  // NOLINT(bugprone-unchecked-optional-access)
  } else if (is_aborted) {
    throw Error(ErrorCode::aborted,
                fmt::format("rank {} aborted the communicator", membership.rank), membership.rank);
  }
}

}  // namespace jitccl
