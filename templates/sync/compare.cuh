#pragma once

#include "collectives/span.cuh"
#include "custom_abi.cuh"
#include "sync/mailbox.cuh"

namespace jitccl {

/// Fails the communicator unless every rank has the same bytes in its tensors. It runs before a
/// call in which one rank applies its bias or its epilogue for all. Each thread hashes its share,
/// and trades the hash with the same thread of every peer.
JITCCL_DEVICE void compare_tensors(const CompareArgs& args) {
  Team<kMaxRanks> team(args.call);
  // With this layout a row is its first slot, so the columns can be those of the actual world.
  Mailbox<kMaxRanks, false, Cells<2>> mailbox(team, args.call.sources);
  const auto mix = [](u64 state, u32 low, u32 high) {
    state = (state ^ (u64{high} << 32 | low)) * 0x9E3779B97F4A7C15;
    return state ^ state >> 29;
  };
  // A sum over packs and their places, so that the total does not depend on the grid.
  u64 hash = 0;
  u32 stretches = 0;
#pragma unroll 1
  for (const Slot& tensor : args.tensors) {
#pragma unroll 1
    for (u64 at = 0; at < tensor.value; at += kMaxLaunchBytes, ++stretches) {
      const u64 rest = tensor.value - at;
      const Span<u8> stretch(static_cast<const u8*>(tensor.data) + at,
                             rest < kMaxLaunchBytes ? static_cast<u32>(rest) : kMaxLaunchBytes);
      team.each(
          stretch.packs(), [&](u32 i) { return stretch.get(i); },
          [&](u32 i, Pack pack) {
            const u64 half = mix(mix(0, i, stretches), pack.word[0], pack.word[1]);
            hash += mix(mix(half, pack.word[2], pack.word[3]), 0, 0);
          });
    }
  }
  if (args.total != nullptr) local_fetch_add(args.total, hash);
  // No word may look like an empty slot.
  const Pack mine = {{static_cast<u32>(hash) >> 1, static_cast<u32>(hash >> 33), 0, 0}};
  const u32 peers = team.args().world - 1;
  const u32 row = Cells<2>::first_slot(team.first_index(), peers);
  const auto peer_in = [&](u32 column) { return sender_in(column, team.rank()); };
#pragma unroll 1
  for (u32 column = 0; column < peers && team.waiter().healthy(); ++column) {
    mailbox.send(peer_in(column), row, mine);
  }
  team.handshake(peers + 1);
  const auto are_same = [](Pack a, Pack b) {
    return a.word[0] == b.word[0] && a.word[1] == b.word[1];
  };
  Pack first = mine;
  bool do_peers_agree = peers > 1;
  int culprit = -1;
  constexpr u32 kInFlight = 4;  // The assemblers of CUDA 12 spill with all peers' at once.
#pragma unroll 1
  for (u32 from = 0; from < peers; from += kInFlight) {
    take_batch<kInFlight>(
        from, 1, peers, [&](u32 column) { return mailbox.look_at_peer(peer_in(column), row); },
        [&](u32 column, Pack seen) {
          const Pack theirs = mailbox.receive(peer_in(column), row, seen);
          if (column == 0) first = theirs;
          do_peers_agree = do_peers_agree && are_same(theirs, first);
          if (!are_same(theirs, mine)) culprit = peer_in(column);
        });
  }
  // The odd one out leaves the report to its peers, as its own would have all ranks blame one.
  if (culprit >= 0 && !do_peers_agree && team.waiter().healthy()) {
    team.waiter().fail(Failure::contents, culprit);
  }
}

}  // namespace jitccl
