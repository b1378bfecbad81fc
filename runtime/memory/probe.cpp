#include "runtime/memory/probe.hpp"

#include <fmt/core.h>

namespace jitccl {
namespace {

enum Row { offered, received, fetched };
using Words = std::array<std::array<u64, kMaxRanks>, 3>;
static_assert(sizeof(Words) == sizeof(Signals::probe));

u64 token(int from, int to) { return 0x6A69'7463'636C'0000 + from * 256 + to; }

void trade(Device& device, int rank, int world, std::span<Signals* const> signals,
           const Function& copy_words, Stream stream) {
  CopyWordsArgs args{};
  for (int peer = 0; peer < world; ++peer) {
    args.from[peer] = &signals[rank]->probe[offered][peer];
    args.to[peer] = &signals[peer]->probe[received][rank];
    args.from[world + peer] = &signals[peer]->probe[offered][rank];
    args.to[world + peer] = &signals[rank]->probe[fetched][peer];
  }
  if (copy_words) {
    device.launch({.function = copy_words.get(),
                   .threads = 2 * world,
                   .args = std::as_bytes(std::span(&args, 1)),
                   .stream = stream,
                   .may_start_early = false});
  } else {
    for (int i = 0; i < 2 * world; ++i) device.copy(args.to[i], args.from[i], sizeof(u64), stream);
  }
  device.synchronize(stream);
}

}  // namespace

void probe(bootstrap::Group& group, Device& device, std::span<Signals* const> signals,
           const Function& copy_words, Stream stream) {
  const int rank = group.rank();
  Words words{};
  group.together("offer words to peers", [&] {
    for (int peer = 0; peer < group.world(); ++peer) words[offered].at(peer) = token(rank, peer);
    device.copy(&signals[rank]->probe, &words, sizeof words, stream);
    device.synchronize(stream);
  });
  group.together("reach the peers",
                 [&] { trade(device, rank, group.world(), signals, copy_words, stream); });
  const auto seen = group.gather("read the peers' words", [&] {
    device.copy(&words, &signals[rank]->probe, sizeof words, stream);
    device.synchronize(stream);
    return bootstrap::encode(words);
  });
  const auto require = [&](Row row, std::string_view access) {
    for (int to = 0; to < group.world(); ++to) {
      for (int from = 0; from < group.world(); ++from) {
        if (bootstrap::decode<Words>(seen[to]).at(row).at(from) == token(from, to)) continue;
        const int actor = group.name_of(row == received ? from : to);
        throw Error(ErrorCode::device,
                    fmt::format("what rank {} {} rank {} does not arrive. Check the PCIe access "
                                "control (ACS) and IOMMU settings",
                                actor, access, group.name_of(row == received ? to : from)),
                    actor);
      }
    }
  };
  require(received, "writes to");
  require(fetched, "reads from");
}

}  // namespace jitccl
