#pragma once

#include "collectives/pulled_sums.cuh"

namespace jitccl {

/// Each rank reads its share of every input, and then every rank's results: one barrier, no fence.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_pull_two_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  const SpanOf<T> output(args.output, args.bytes);
  const Stretch own = Stretch::of(output.packs(), World * args.step_rows, team.block());
  PulledSums<T, Op, World> sums(team, args, own);

  sums.run([&] {
    team.template each_in_block<4>(
        own.count, [&](u32 n) { return sums.peek(n); },
        [&](u32 n, Pack peeked) { output.put(own.first + n, sums.await(n, peeked)); });
  });
}

}  // namespace jitccl
