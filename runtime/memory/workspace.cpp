#include "runtime/memory/workspace.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "runtime/base/log.hpp"
#include "runtime/base/names.hpp"
#include "runtime/memory/probe.hpp"

namespace jitccl {
namespace {

constexpr std::size_t kPage = 1024;
constexpr std::size_t kMostOutboxRows = 8192;

std::size_t pages(std::size_t bytes) { return bytes / kPage * kPage; }

/// Offsets in a workspace, the same on every rank. Links take a fifth of what signals leave.
struct Layout {
  Layout(std::size_t bytes, int world, int blocks)
      : link_blocks(std::min(blocks, kMaxLinkBlocks)), links(world - 1) {
    const auto signal_bytes = [](int rows) {
      return pages(offsetof(Signals, flags) + rows * sizeof(Signals::flags[0])) + kPage;
    };
    take(signal_bytes(blocks));
    link_signals = take(signal_bytes(link_blocks), 2 * links);
    statistics = take(std::bit_floor(bytes / 64));
    arrivals = take(pages(world * blocks * sizeof(u64)) + kPage);
    zeroed_bytes = used_;

    const std::size_t room = bytes - used_;
    const std::size_t link_room = links == 0 ? 0 : room / 5 / links;
    const std::size_t outbox_count = std::min(blocks, kMaxOutboxBlocks);
    constexpr std::size_t kOutboxRowBytes = kOutboxEighths * kPackBytes / 8;
    outbox_rows = std::clamp<std::size_t>(
        std::bit_floor(room / 14 / outbox_count / kOutboxRowBytes), kRowGroup, kMostOutboxRows);
    outboxes = take(pages(outbox_count * outbox_rows * kOutboxRowBytes) + kPage);
    mailbox = take(pages(room / 4 - outboxes.bytes));
    link_mailboxes = take(pages(link_room / 3), links);
    emptied_bytes = used_ - zeroed_bytes;
    link_staging = take(pages(link_room * 2 / 3), links);
    staging = take(pages((bytes - used_) / 2), 2);
  }

  /// Equal areas, side by side.
  struct Areas {
    std::size_t start;
    std::size_t bytes;
    [[nodiscard]] std::size_t at(int index) const { return start + index * bytes; }
  };

  int link_blocks;
  int links;
  Areas link_signals{};  ///< A sender's and a receiver's for each peer.
  Areas statistics{};
  Areas arrivals{};
  Areas outboxes{};
  std::size_t outbox_rows;
  Areas mailbox{};
  Areas link_mailboxes{};
  Areas link_staging{};
  Areas staging{};
  std::size_t zeroed_bytes;   ///< From the start.
  std::size_t emptied_bytes;  ///< After those.

 private:
  Areas take(std::size_t bytes, int count = 1) {
    return {std::exchange(used_, used_ + count * bytes), bytes};
  }
  std::size_t used_ = 0;
};

Window staging_window(const Region& region, Layout::Areas areas, int index) {
  return region.window(areas.at(index), pages(areas.bytes / 2));
}

/// Each slot of a mailbox also has a byte for its note.
Window mailbox_window(const Region& region, Layout::Areas areas, int index) {
  return region.window(areas.at(index), pages(areas.bytes / 2 / (kPackBytes + 1) * kPackBytes));
}

/// A link's data waits at the receiver, which is rank 1 of its team.
Channel link(const Region& region, const Layout& layout, int sender, int receiver, int own_rank) {
  const auto place = [](int peer, int at) { return peer > at ? peer - 1 : peer; };
  const auto signals = [&](int rank, int index) {
    return reinterpret_cast<Signals*>(region.on[rank].get() + layout.link_signals.at(index));
  };
  const auto at_receiver = [&](const Window& window) {
    return Window{{nullptr, window.base[receiver]}, window.bank_packs};
  };
  const int index = place(sender, receiver);
  return {.team = {.signals = {signals(sender, 2 * place(receiver, sender)),
                               signals(receiver, 2 * index + 1)},
                   .members = {static_cast<u8>(sender), static_cast<u8>(receiver)},
                   .max_blocks = static_cast<u16>(layout.link_blocks),
                   .rank = static_cast<u8>(own_rank == receiver),
                   .world = 2},
          .world = 2,
          .mailbox = at_receiver(mailbox_window(region, layout.link_mailboxes, index)),
          .sinks = at_receiver(staging_window(region, layout.link_staging, index))};
}

void open_channels(Workspace& workspace, const Layout& layout, int rank, int world, int blocks) {
  const Region& region = workspace.region;
  workspace.all = {.team = {.max_blocks = static_cast<u16>(blocks),
                            .rank = static_cast<u8>(rank),
                            .world = static_cast<u8>(world)},
                   .world = world,
                   .mailbox = mailbox_window(region, layout.mailbox, 0),
                   .outbox = region.window(layout.outboxes.start, layout.outbox_rows * kPackBytes),
                   .sources = staging_window(region, layout.staging, 0),
                   .sinks = staging_window(region, layout.staging, 1)};
  for (int peer = 0; peer < world; ++peer) {
    workspace.all.team.signals[peer] = reinterpret_cast<Signals*>(region.on[peer].get());
    workspace.all.team.members[peer] = static_cast<u8>(peer);
    if (peer == rank) continue;
    workspace.to[peer] = link(region, layout, rank, peer, rank);
    workspace.from[peer] = link(region, layout, peer, rank, rank);
  }
  workspace.arrivals = region.window(layout.arrivals.start);
  workspace.statistics = {reinterpret_cast<u64*>(region.on[rank].get() + layout.statistics.start),
                          layout.statistics.bytes / sizeof(u64)};
}

/// Peers learn of the memory only after this, so no signal of theirs can be wiped.
void clear(Device& device, const Layout& layout, std::byte* memory, Stream stream) {
  device.fill(memory, 0, layout.zeroed_bytes / 4, stream);
  device.fill(memory + layout.zeroed_bytes, kEmptyWord, layout.emptied_bytes / 4, stream);
  device.synchronize(stream);
}

Workspace make_over(const Sharing& sharing, std::size_t bytes, int max_blocks,
                    const Function& copy_words) {
  bootstrap::Group& group = sharing.group;
  Device& device = *sharing.device;
  const Layout layout(bytes, group.world(), max_blocks);
  std::unique_ptr<Queue> queue;
  Workspace workspace{.transport = sharing.transport};
  workspace.region =
      sharing.allocate("share the workspace", bytes, MemoryUse::signals, [&](std::byte* memory) {
        queue = device.make_queue();
        clear(device, layout, memory, queue->stream());
      });
  open_channels(workspace, layout, group.rank(), group.world(), max_blocks);
  probe(group, device, workspace.all.team.signals, copy_words, queue->stream());
  return workspace;
}

}  // namespace

Workspace make_workspace(Sharing sharing, std::size_t bytes, int max_blocks,
                         std::span<const Transport> transports, const Function& copy_words) {
  std::string reasons;
  int culprit = -1;
  for (const Transport transport : transports) {
    try {
      sharing.transport = transport;
      return make_over(sharing, bytes, max_blocks, copy_words);
    } catch (const Error& error) {
      sharing.group.check();  // Otherwise every rank has thrown at the same step, and all move on.
      const std::string reason = fmt::format("{}: {}", name(transport), error.what());
      log(LogLevel::info, "cannot use transport " + reason);
      reasons += "\n  " + reason;
      culprit = error.rank();
    }
  }
  throw Unreachable(
      {ErrorCode::device, "the ranks cannot map each other's memory." + reasons, culprit});
}

void remap_workspace(const Sharing& sharing, const Workspace& workspace) {
  const Layout layout(workspace.region.bytes, workspace.all.world, workspace.all.team.max_blocks);
  sharing.remap("resume", workspace.region, MemoryUse::signals, [&](std::byte* memory) {
    clear(*sharing.device, layout, memory, sharing.device->make_queue()->stream());
  });
}

}  // namespace jitccl
