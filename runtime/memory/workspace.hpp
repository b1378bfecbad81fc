#pragma once

#include "runtime/memory/region.hpp"

namespace jitccl {

/// The part of the workspaces that one team uses: all ranks, or a sender and a receiver.
struct Channel {
  TeamArgs team{};  ///< With its signals, members, max_blocks, rank and world.
  int world = 0;
  Window mailbox{};  ///< Two banks, then the notes.
  Window outbox{};   ///< Its banks are those of one block.
  Window sources{};
  Window sinks{};
  u64 position = 0;  ///< Calls and launches so far.
  u64 facts = 0;     ///< Stands for what the ranks must agree on in this call, beyond a launch.

  /// Rows that a call can use in the mailbox, in whole groups.
  [[nodiscard]] std::size_t mailbox_rows() const {
    return mailbox.bank_packs / kRowGroup / (world > 1 ? world - 1 : 1) * kRowGroup;
  }
};

/// The memory through which ranks signal and stage, mapped by all.
struct Workspace {
  Region region;
  Transport transport = Transport::automatic;
  Channel all;
  std::array<Channel, kMaxRanks> to;    ///< For sending to each peer.
  std::array<Channel, kMaxRanks> from;  ///< For receiving from each peer.
  std::span<u64> statistics;            ///< For NormArgs.
  Window arrivals{};                    ///< For GemmArgs.

  [[nodiscard]] Signals* signals(int rank) const { return all.team.signals[rank]; }
};

/// The ranks cannot map each other's memory. All of a group throw it together.
class Unreachable : public Error {
 public:
  explicit Unreachable(const Error& error) : Error(error) {}
};

/// Collective: sets up a workspace over the first transport that is proven to work for all ranks.
/// `copy_words` is as for `probe`.
Workspace make_workspace(Sharing sharing, std::size_t bytes, int max_blocks,
                         std::span<const Transport> transports, const Function& copy_words);
/// Collective: makes a workspace that `Sharing::unmap` has given back as good as new.
void remap_workspace(const Sharing& sharing, const Workspace& workspace);

}  // namespace jitccl
