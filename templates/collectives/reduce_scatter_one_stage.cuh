#pragma once

#include "collectives/parts.cuh"
#include "collectives/pieces.cuh"
#include "sync/pipeline.cuh"

namespace jitccl {

/// Each rank reads its part of every input. If it cannot reach them, it is sent those parts.
template <class T, class Op, int World>
JITCCL_DEVICE void reduce_scatter_one_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  const Parts<T> input(args.input, args);
  const u32 row = args.output_row_packs;
  const SpanOf<T> output(args.output, row == 0 ? args.bytes : kMaxLaunchBytes);

  if (!is_staged(args.sources)) {
    // Peers may still be producing their inputs.
    if (!team.early_barrier()) return;
    team.template each<(World < 2 ? 4 : 8 / World)>(
        ceil_div(args.bytes, kPackBytes),
        [&](u32 i) {
          const u64 place = input.position(team.rank(), i);
          return from_each_rank<World>(
              [&](int rank) { return load_once(args.sources.base[rank] + place); });
        },
        [&](u32 i, const Packs<World>& terms) {
          const u32 at =
              row == 0 ? i : i / row * static_cast<u32>(args.pitch / kPackBytes) + i % row;
          output.put(at, result_of<T, Op>(args, i, terms));
        });
    // No rank may reuse its input while a peer still reads it.
    team.exit_barrier(Ordering::relaxed);
    return;
  }

  RowPipeline<World> pipeline(team, args);
  pipeline.run(
      [&](Piece piece) {
        const Stretch rows = pipeline.rows_of(piece);
        pipeline.each_cell(
            rows.count, [&](Cell to) { return input.get(to.peer, rows.first + to.row); },
            [&](Cell to, Pack pack) { pipeline.send(args.sources, piece, to, pack); });
      },
      [&](Piece piece) {
        const Stretch rows = pipeline.rows_of(piece);
        pipeline.template each<kRowsInFlight<World>>(
            rows.count,
            [&](u32 n) {
              return pipeline.received_with(args.sources, piece, n,
                                            input.get(team.rank(), rows.first + n));
            },
            [&](u32 n, const Packs<World>& terms) {
              output.put(rows.first + n, result_of<T, Op>(args, rows.first + n, terms));
            });
      });
}

}  // namespace jitccl
