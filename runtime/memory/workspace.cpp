#include "runtime/memory/workspace.hpp"

#include <fmt/core.h>

#include "runtime/log.hpp"
#include "runtime/ops/names.hpp"

namespace jitccl {
namespace {

constexpr std::size_t kPage = 4096;

struct Layout {
  explicit Layout(std::size_t bytes)
      : mailbox_bank(bytes / 8 / kPage * kPage),
        sources((kMailbox + 2 * (mailbox_bank + mailbox_bank / kPackBytes)) / kPage * kPage +
                kPage),
        staging_bank((bytes - sources) / 4 / kPage * kPage),
        sinks(sources + 2 * staging_bank) {}

  static constexpr std::size_t kMailbox = sizeof(Signals) / kPage * kPage + kPage;
  std::size_t mailbox_bank;
  std::size_t sources;
  std::size_t staging_bank;
  std::size_t sinks;
};

/// Drivers have been known to report peer access and then drop the writes.
void probe(bootstrap::Group& group, Device& device, const Workspace& workspace, Stream stream) {
  const auto token = [](int from, int to) -> u64 {
    return 0x6A69'7463'636C'0000 + from * 256 + to;
  };
  const int rank = group.rank();
  group.together("write to peers", [&] {
    for (int peer = 0; peer < group.world(); ++peer) {
      const u64 word = token(rank, peer);
      device.copy(&workspace.signals(peer)->probe[rank], &word, sizeof word, stream);
      device.synchronize(stream);
    }
  });
  using Words = std::array<u64, kMaxRanks>;
  const auto seen = group.gather("read from peers", [&] {
    Words words{};
    device.copy(words.data(), &workspace.signals(rank)->probe, sizeof words, stream);
    device.synchronize(stream);
    return bootstrap::encode(words);
  });
  for (int to = 0; to < group.world(); ++to) {
    for (int from = 0; from < group.world(); ++from) {
      if (bootstrap::decode<Words>(seen[to])[from] == token(from, to)) continue;
      throw Error(ErrorCode::device,
                  fmt::format("what rank {} writes to rank {} does not arrive. Check the PCIe "
                              "access control (ACS) and IOMMU settings",
                              from, to),
                  from);
    }
  }
}

Workspace make_over(Transport transport, bootstrap::Group& group,
                    const std::shared_ptr<Device>& device, std::size_t bytes) {
  const Layout layout(bytes);
  std::unique_ptr<Queue> queue;
  Workspace workspace{.transport = transport};
  workspace.region = share(group, device, "share the workspace", bytes, [&] {
    queue = device->make_queue();
    Memory memory = device->allocate(bytes, transport, MemoryUse::signals);
    // Peers learn of the memory only after this, so no signal of theirs can be wiped.
    device->fill(memory.get(), 0, Layout::kMailbox / 4, queue->stream());
    device->fill(memory.get() + Layout::kMailbox, kEmptyWord, 2 * layout.mailbox_bank / 4,
                 queue->stream());
    device->synchronize(queue->stream());
    return memory;
  });
  probe(group, *device, workspace, queue->stream());
  workspace.mailbox = workspace.region.window(Layout::kMailbox, layout.mailbox_bank);
  workspace.sources = workspace.region.window(layout.sources, layout.staging_bank);
  workspace.sinks = workspace.region.window(layout.sinks, layout.staging_bank);
  return workspace;
}

}  // namespace

Workspace make_workspace(bootstrap::Group& group, const std::shared_ptr<Device>& device,
                         std::size_t bytes, std::span<const Transport> transports) {
  std::string reasons;
  int culprit = -1;
  for (const Transport transport : transports) {
    try {
      return make_over(transport, group, device, bytes);
    } catch (const Error& error) {
      group.check();  // Otherwise every rank has thrown at the same step, and all move on.
      const std::string reason = fmt::format("{}: {}", name(transport), error.what());
      log(LogLevel::info, "cannot use transport " + reason);
      reasons += "\n  " + reason;
      culprit = error.rank();
    }
  }
  throw Error(ErrorCode::device, "the ranks cannot map each other's memory." + reasons, culprit);
}

}  // namespace jitccl
