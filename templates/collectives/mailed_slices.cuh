#pragma once

#include "collectives/pieces.cuh"

namespace jitccl {

/// The second half of a low-latency all-reduce in two stages: each rank mails the result for its
/// slice to all. Slices are whole groups of rows; what they have past the message's end travels as
/// padding. Results take the mailbox's second `rows` rows.
template <class T, class Op, int World>
struct MailedSlices {
  JITCCL_DEVICE MailedSlices(Team<World>& ranks, const CollectiveArgs& arguments,
                             const Window& window)
      : team(ranks),
        args(arguments),
        mailbox(ranks, window),
        rows(ceil_div(arguments.bytes, kPackBytes * World * kRowGroup) * kRowGroup),
        own(ranks.rank() * rows) {}

  /// The packs of the peers' slices.
  [[nodiscard]] JITCCL_DEVICE u32 cells() const { return (World - 1) * rows; }
  [[nodiscard]] JITCCL_DEVICE u32 pack_of(u32 n) const {
    return mailbox.cell(n).peer * rows + mailbox.cell(n).row;
  }

  /// `terms(i)` gives every rank's pack i of the own slice.
  template <class Terms>
  JITCCL_DEVICE void reduce_and_share(Terms terms) {
    const SpanOf<T> output(args.output, args.bytes);
    team.each(rows, terms, [&](u32 i, const Packs<World>& all) {
      const Pack result = result_of<T, Op>(args, own + i, all);
      mailbox.send_to_peers(rows + i, result);
      output.put(own + i, result);
    });
    team.sync_block();
    team.each(
        cells(),
        [&](u32 n) { return mailbox.receive(mailbox.cell(n).peer, rows + mailbox.cell(n).row); },
        [&](u32 n, Pack pack) { output.put(pack_of(n), pack); });
  }

  Team<World>& team;
  const CollectiveArgs& args;
  MailboxOf<T, World> mailbox;
  u32 rows;
  u32 own;  ///< The first pack of this rank's slice.
};

}  // namespace jitccl
