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
  const Slices slices(input.packs(), World);
  const u32 own_start = slices.start(team.rank());
  const u32 own_count = slices.count(team.rank());
  const u32 first_result = slices.start(World);
  // Numbers the packs of the other ranks' slices.
  const auto foreign = [&](u32 n) { return n < own_start ? n : n + own_count; };

  team.template each<2>(
      slices.total - own_count, [&](u32 n) { return input.get(foreign(n)); },
      [&](u32 n, Pack pack) {
        mailbox.send(foreign(n) / slices.size, own_start + foreign(n) % slices.size, pack);
      });
  team.greet();
  team.each(
      own_count,
      [&](u32 i) { return mailbox.receive_from_peers(i, slices.size, input.get(own_start + i)); },
      [&](u32 i, const Packs<World>& all) {
        const Pack result = reduce_in_rank_order<T, Op>(all);
        mailbox.send_to_peers(first_result + own_start + i, result);
        output.put(own_start + i, result);
      });
  team.each(
      slices.total - own_count,
      [&](u32 n) { return mailbox.receive(foreign(n) / slices.size, first_result + foreign(n)); },
      [&](u32 n, Pack pack) { output.put(foreign(n), pack); });
}

}  // namespace jitccl
