#pragma once

#include "collectives/pieces.cuh"
#include "sync/pipeline.cuh"

namespace jitccl {

/// Each rank reads every input whole, or else the copies that their ranks make piece by piece.
template <class T, class Op, int World>
JITCCL_DEVICE void all_reduce_one_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  const SpanOf<T> output(args.output, args.bytes);
  const auto finish = [&](u32 i, const Packs<World>& terms) {
    output.put(i, result_of<T, Op>(args, i, terms));
  };

  if (!is_staged(args.sources)) {
    // Peers may still be producing their inputs.
    if (!team.early_barrier()) return;
    team.template each<kRowsInFlight<World>>(
        output.packs(), [&](u32 i) { return load_directly<World>(args.sources, i); }, finish);
    // No rank may reuse its input while a peer still reads it.
    team.exit_barrier(Ordering::relaxed);
    return;
  }

  const SpanOf<T> input(args.input, args.bytes);
  RowPipeline<World> pipeline(team, args);
  const auto copy_of = [&](int rank, Piece piece, u32 row) {
    return pipeline.at(args.sources, rank, piece, row);
  };
  pipeline.run(
      [&](Piece piece) {
        const Stretch rows = pipeline.rows_of(piece);
        pipeline.template each<kPacksInFlight>(
            rows.count, [&](u32 row) { return input.get(rows.first + row); },
            [&](u32 row, Pack pack) { store(copy_of(team.rank(), piece, row), pack); });
      },
      [&](Piece piece) {
        const Stretch rows = pipeline.rows_of(piece);
        pipeline.template each<kRowsInFlight<World>>(
            rows.count,
            [&](u32 row) {
              return from_each_rank<World>(
                  [&](int rank) { return load(copy_of(rank, piece, row)); });
            },
            [&](u32 row, const Packs<World>& terms) { finish(rows.first + row, terms); });
      });
}

}  // namespace jitccl
