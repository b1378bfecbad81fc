#pragma once

#include "collectives/exchange.cuh"
#include "sync/pipeline.cuh"

namespace jitccl {

template <class Pattern, int World>
JITCCL_DEVICE void write_to_outputs(Team<World>& team, const CollectiveArgs& args) {
  const Pattern input(args);
  const Parts<u8> output(args.output, args);
  const Slices parts(World * ceil_div(args.bytes, kPackBytes), World);
  const auto deliver = [&](int peer, u32 i, Pack pack) {
    store(args.sinks.base[peer] + output.position(team.rank(), i), pack);
  };

  // Peers may still be reading their outputs.
  if (!team.early_barrier()) return;
  if constexpr (kSame<Pattern, AllGather>) {
    team.template each<4>(
        parts.size, [&](u32 i) { return input.get(0, i); },
        [&](u32 i, Pack pack) {
#pragma unroll
          for (int peer = 0; peer < World; ++peer) deliver(peer, i, pack);
        });
  } else {
    copy_slices<4>(team, parts, [&](int peer, u32 i) { return input.get(peer, i); }, deliver);
  }
  // Every peer's share must have landed.
  team.exit_barrier(Ordering::release);
}

template <class Pattern, int World>
JITCCL_DEVICE void write_through_staging(Team<World>& team, const CollectiveArgs& args) {
  constexpr bool kIsSameForAll = kSame<Pattern, AllGather>;
  const Pattern input(args);
  const Parts<u8> output(args.output, args);
  RowPipeline<World> pipeline(team, args);
  pipeline.run(
      [&](Piece piece) {
        const Stretch rows = pipeline.rows_of(piece);
        pipeline.template each<(World > 2 ? 2 : kPacksInFlight)>(
            rows.count, [&](u32 row) { return input.get(team.rank(), rows.first + row); },
            [&](u32 row, Pack pack) {
              output.put(team.rank(), rows.first + row, pack);
#pragma unroll
              for (u32 column = 0; kIsSameForAll && column != World - 1; ++column) {
                pipeline.send(args.sinks, piece, {sender_in(column, team.rank()), row}, pack);
              }
            });
        if constexpr (!kIsSameForAll) {
          pipeline.each_cell(
              rows.count, [&](Cell to) { return input.get(to.peer, rows.first + to.row); },
              [&](Cell to, Pack pack) { pipeline.send(args.sinks, piece, to, pack); });
        }
      },
      [&](Piece piece) {
        const Stretch rows = pipeline.rows_of(piece);
        pipeline.each_cell(
            rows.count, [&](Cell from) { return pipeline.received(args.sinks, piece, from); },
            [&](Cell from, Pack pack) { output.put(from.peer, rows.first + from.row, pack); });
      });
}

/// Each rank writes every peer's share into that peer's output, or into its staging memory.
template <class Pattern, int World>
JITCCL_DEVICE void exchange_write(const CollectiveArgs& args) {
  Team<World> team(args);
  is_staged(args.sinks) ? write_through_staging<Pattern>(team, args)
                        : write_to_outputs<Pattern>(team, args);
}

}  // namespace jitccl
