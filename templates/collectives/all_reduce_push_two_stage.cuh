#pragma once

#include "collectives/pieces.cuh"

namespace jitccl {

/// Each rank mails every slice to its owner, who mails the result to all: two trips, no barrier,
/// and 2 / World of the traffic of a plain push.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_push_two_stage(const CollectiveArgs& args) {
  Team<World> team(args.team);
  MailboxOf<T, World> mailbox(team, args.sources);
  const SpanOf<T> input(args.input, args.bytes);
  const SpanOf<T> output(args.output, args.bytes);
  // Slices are whole groups of rows; what they have past the message's end travels as padding.
  const u32 rows = ceil_div(input.packs(), World * kRowGroup) * kRowGroup;
  const u32 own = team.rank() * rows;
  const auto pack_of = [&](u32 n) { return mailbox.cell(n).peer * rows + mailbox.cell(n).row; };

  team.each(
      (World - 1) * rows, [&](u32 n) { return input.get(pack_of(n)); },
      [&](u32 n, Pack pack) { mailbox.send(mailbox.cell(n).peer, mailbox.cell(n).row, pack); });
  team.greet();
  team.each(
      rows, [&](u32 i) { return mailbox.receive_from_peers(i, input.get(own + i)); },
      [&](u32 i, const Packs<World>& all) {
        const Pack result = result_of<T, Op>(args, own + i, all);
        mailbox.send_to_peers(rows + i, result);
        output.put(own + i, result);
      });
  team.each(
      (World - 1) * rows,
      [&](u32 n) { return mailbox.receive(mailbox.cell(n).peer, rows + mailbox.cell(n).row); },
      [&](u32 n, Pack pack) { output.put(pack_of(n), pack); });
}

}  // namespace jitccl
