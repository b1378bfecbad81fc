#pragma once

#include "collectives/pieces.cuh"
#include "sync/pipeline.cuh"

namespace jitccl {

/// The root owns no share of a message, so that no byte leaves it twice.
template <int World>
inline constexpr int kOwners = World > 1 ? World - 1 : 1;

/// The root sends each peer a share of every piece, and all read the shares from there.
template <int World>
JITCCL_DEVICE void broadcast_through_staging(Team<World>& team, const CollectiveArgs& args) {
  const Span<u8> input(args.input, args.bytes);
  const Span<u8> output(args.output, args.bytes);
  const bool is_root = team.rank() == args.root;
  const u32 span = kOwners<World> * args.step_rows;
  Pipeline<World> pipeline(team, ceil_div(output.packs(), span), args.step_rows);
  const auto share = [&](Piece piece, u32 n) {
    const Cell owner = Stripes<kOwners<World>>::owner_of(n);
    const int peer = World > 1 && owner.peer >= args.root ? owner.peer + 1 : owner.peer;
    return pipeline.at(args.sinks, peer, piece, owner.row);
  };
  pipeline.run(
      [&](Piece piece) {
        const Stretch all = Stretch::of(output.packs(), span, piece.number);
        pipeline.template each<kPacksInFlight>(
            is_root ? all.count : 0, [&](u32 n) { return input.get(all.first + n); },
            [&](u32 n, Pack pack) {
              store(share(piece, n), pack);
              if (args.output != args.input) output.put(all.first + n, pack);
            });
      },
      [&](Piece piece) {
        const Stretch all = Stretch::of(output.packs(), span, piece.number);
        pipeline.template each<kPacksInFlight>(
            is_root ? 0 : all.count, [&](u32 n) { return load(share(piece, n)); },
            [&](u32 n, Pack pack) { output.put(all.first + n, pack); });
      });
}

/// Each peer reads one slice of the root's input, and writes it to every output that lacks it. That
/// spreads the work over the peers, and the traffic over all links.
template <int World>
JITCCL_DEVICE void broadcast_two_stage(const CollectiveArgs& args) {
  Team<World> team(args);
  if (is_staged(args.sinks)) return broadcast_through_staging(team, args);
  Slices slices(ceil_div(args.bytes, kPackBytes), kOwners<World>);
  slices.size = ceil_div(slices.size, kRowGroup) * kRowGroup;  // A wave stores whole cache lines.
  const bool is_root = team.rank() == args.root;

  // Peers cannot reach a plain input, and read the root's output instead.
  const bool stages = is_root && args.input != args.sources.base[args.root];
  if (stages) stage_input<u8>(team, args, slices);
  // The root may still be producing its input, and peers reading their outputs.
  if (!team.barrier(Phase::entry, stages ? Ordering::release : Ordering::relaxed)) return;
  const int slice = team.rank() > args.root ? team.rank() - 1 : team.rank();
  const u32 start = is_root ? 0 : slices.start(slice);
  const bool root_has_output = args.sources.base[args.root] == args.sinks.base[args.root];
  // A root with no peers is its own owner.
  const u32 count = World == 1 ? (root_has_output ? 0 : slices.total)
                    : is_root  ? 0
                               : slices.count(slice);
  team.template each<4>(
      count, [&](u32 i) { return load_once(team.at(args.sources, args.root, start + i)); },
      [&](u32 i, Pack pack) {
#pragma unroll
        for (int rank = 0; rank < World; ++rank) {
          if (rank != args.root || !root_has_output) store(args.sinks.base[rank] + start + i, pack);
        }
      });
  // No rank may read its output, or reuse its input, until all have finished.
  team.barrier(Phase::exit, Ordering::release);
}

}  // namespace jitccl
