#pragma once

#include "collectives/pieces.cuh"
#include "sync/pipeline.cuh"

namespace jitccl {

/// The stages of an all-reduce in a pipeline. The ranks own the packs of a piece in Stripes.
template <class T, class Op, int World, class Input = PlainInput>
class StagedSums {
 public:
  /// A piece has `span` packs of the message.
  JITCCL_DEVICE StagedSums(Team<World>& team, const CollectiveArgs& args, u32 span)
      : pipeline(team, ceil_div(ceil_div(args.bytes, kPackBytes), span), args.step_rows),
        team_(team),
        args_(args),
        span_(span) {}

  [[nodiscard]] JITCCL_DEVICE Stretch stretch(Piece piece) const {
    return Stretch::of(ceil_div(args_.bytes, kPackBytes), span_, piece.number);
  }

  /// Sends each owner its terms, unless it can read the input.
  JITCCL_DEVICE void scatter(Piece piece) const {
    if (!is_staged(args_.sources)) return;
    const Stretch all = stretch(piece);
    const auto input = Input::template of<T>(team_, args_);
    pipeline.template each_cell<Input::template kPacks<kPacksInFlight>>(
        Owners::rows_of(all.count),
        [&](Cell to) { return input.get(all.first + Owners::pack_of(to)); },
        [&](Cell to, Pack pack) { pipeline.send(args_.sources, piece, to, pack); });
  }

  /// Calls `put(row, index, result)` for this rank's rows, each of which is pack `index`.
  template <class Put>
  JITCCL_DEVICE void reduce(Piece piece, Put put) const {
    const Stretch own = stretch(piece);
    const auto input = Input::template of<T>(team_, args_);
    const auto pack_of = [&](u32 row) { return Owners::pack_of({team_.rank(), row}); };
    pipeline.template each<Input::template kPacks<kRowsInFlight<World>>>(
        Owners::rows_of(own.count),
        [&](u32 row) {
          // Padding loads a pack that exists, and drops it.
          const u32 index = own.first + (pack_of(row) < own.count ? pack_of(row) : 0);
          if (!is_staged(args_.sources)) return load_directly<World>(args_.sources, index);
          return pipeline.received_with(args_.sources, piece, row, input.get(index));
        },
        [&](u32 row, const Packs<World>& terms) {
          const u32 index = own.first + pack_of(row);
          if (pack_of(row) < own.count) put(row, index, result_of<T, Op>(args_, index, terms));
        });
  }

  /// Where an owner may leave a result for the others to read.
  [[nodiscard]] JITCCL_DEVICE Pack* result(Piece piece, Cell of) const {
    return pipeline.at(args_.sinks, of.peer, piece, of.row);
  }

  /// An all-reduce in which each owner `Writes` its results to the peers, or else they read them.
  template <bool Writes>
  static JITCCL_DEVICE void all_reduce(Team<World>& team, const CollectiveArgs& args) {
    StagedSums sums(team, args, World * args.step_rows);
    const SpanOf<T> output(args.output, args.bytes);
    const auto share = [&](Piece piece) {
      sums.reduce(piece, [&](u32 row, u32 index, Pack result) {
        if (!is_staged(args.sinks)) return store_on_each_rank<World>(args.sinks, index, result);
        output.put(index, result);
        if constexpr (Writes) {
#pragma unroll
          for (u32 column = 0; column != World - 1; ++column) {
            sums.pipeline.send(args.sinks, piece, {sender_in(column, team.rank()), row}, result);
          }
        } else {
          store(sums.result(piece, {team.rank(), row}), result);
        }
      });
    };
    const auto collect = [&](Piece piece) {
      const Stretch all = sums.stretch(piece);
      sums.pipeline.each_cell(
          is_staged(args.sinks) ? Owners::rows_of(all.count) : 0,
          [&](Cell from) {
            return Writes ? sums.pipeline.received(args.sinks, piece, from)
                          : load(sums.result(piece, from));
          },
          [&](Cell from, Pack pack) { output.put(all.first + Owners::pack_of(from), pack); });
    };
    sums.pipeline.run([&](Piece piece) { sums.scatter(piece); }, share, collect);
  }

  Pipeline<World> pipeline;

 private:
  using Owners = Stripes<World>;

  Team<World>& team_;
  const CollectiveArgs& args_;
  u32 span_;
};

}  // namespace jitccl
