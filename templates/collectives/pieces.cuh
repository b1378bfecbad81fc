#pragma once

// Steps that several algorithms take.

#include "collectives/reduce.cuh"
#include "collectives/span.cuh"

namespace jitccl {

/// How many rows of World packs a thread loads before it uses the first: 8 loads in flight.
template <int World>
inline constexpr int kRowsInFlight = World < 2 ? 4 : 8 / World;

/// Whether a window is workspace, which data has to be copied into or out of.
JITCCL_DEVICE bool is_staged(const Window& window) { return window.bank_packs != 0; }
JITCCL_DEVICE Ordering ordering_of(const Window& window) {
  return is_staged(window) ? Ordering::release : Ordering::relaxed;
}

/// A message cut into one slice a rank. The last slices may be short, or empty.
struct Slices {
  JITCCL_DEVICE Slices(u32 packs, int world) : total(packs), size(ceil_div(packs, world)) {}

  [[nodiscard]] JITCCL_DEVICE u32 start(int rank) const { return rank * size; }
  [[nodiscard]] JITCCL_DEVICE u32 count(int rank) const {
    const u32 rest = start(rank) < total ? total - start(rank) : 0;
    return rest < size ? rest : size;
  }

  u32 total;
  u32 size;
};

/// `get(rank)` for every rank, all in flight together.
template <int World, class Get>
JITCCL_DEVICE Packs<World> from_each_rank(Get get) {
  Packs<World> packs;
#pragma unroll
  for (int rank = 0; rank < World; ++rank) packs.of[rank] = get(rank);
  return packs;
}

/// Calls `put(owner, i, get(owner, i))` for pack i of every rank's slice, padding included, in the
/// block that handles pack i of a slice in the other steps too.
template <int InFlight = 4, int World, class Get, class Put>
JITCCL_DEVICE void copy_slices(Team<World>& team, Slices slices, Get get, Put put) {
  constexpr int kAtOnce = World <= InFlight ? World : (World + 1) / 2;
#pragma unroll 1
  for (int first = 0; first < World; first += kAtOnce) {
    // Ranks start at different peers. With 5 or 7 the last slice is the first again, harmlessly.
    const auto owner = [&](int k) { return (team.rank() + first + k) % World; };
    team.template each<InFlight / kAtOnce>(
        slices.size,
        [&](u32 i) { return from_each_rank<kAtOnce>([&](int k) { return get(owner(k), i); }); },
        [&](u32 i, const Packs<kAtOnce>& packs) {
#pragma unroll
          for (int k = 0; k < kAtOnce; ++k) put(owner(k), i, packs.of[k]);
        });
  }
}

template <int World>
JITCCL_DEVICE void store_on_each_rank(Team<World>& team, const Window& window, u32 index,
                                      Pack pack) {
#pragma unroll
  for (int rank = 0; rank < World; ++rank) store(team.at(window, rank, index), pack);
}

/// Reduces every rank's pack `index`, and gives all ranks the result.
template <class T, class Op, int World>
JITCCL_DEVICE void share_result(Team<World>& team, const CollectiveArgs& args, u32 index,
                                const Packs<World>& packs) {
  store_on_each_rank(team, args.sinks, index, result_of<T, Op>(args, index, packs));
}

/// Gives all ranks the reduction of this rank's slice, of which `get(rank, i)` is one rank's pack.
template <class T, class Op, int World, class Get>
JITCCL_DEVICE void reduce_and_share(Team<World>& team, const CollectiveArgs& args, Slices slices,
                                    Get get) {
  const u32 start = slices.start(team.rank());
  team.template each<kRowsInFlight<World>>(
      slices.count(team.rank()),
      [&](u32 i) { return from_each_rank<World>([&](int rank) { return get(rank, i); }); },
      [&](u32 i, const Packs<World>& packs) { share_result<T, Op>(team, args, start + i, packs); });
}

/// Ends a two-stage algorithm, with every rank's slice in the output.
template <class T, int World>
JITCCL_DEVICE void collect_slices(Team<World>& team, const CollectiveArgs& args, Slices slices) {
  // No rank may read its results, or reuse its input, until all have finished.
  if (!team.barrier(Phase::exit, Ordering::release) || !is_staged(args.sinks)) return;
  const SpanOf<T> output(args.output, args.bytes);
  copy_slices(
      team, slices,
      [&](int owner, u32 i) {
        return load(team.at(args.sinks, team.rank(), slices.start(owner) + i));
      },
      [&](int owner, u32 i, Pack pack) { output.put(slices.start(owner) + i, pack); });
}

/// Copies the input to where peers will read it, slice by slice.
template <class T, int World>
JITCCL_DEVICE void stage_input(Team<World>& team, const CollectiveArgs& args, Slices slices) {
  const SpanOf<T> input(args.input, args.bytes);
  copy_slices(
      team, slices, [&](int owner, u32 i) { return input.get(slices.start(owner) + i); },
      [&](int owner, u32 i, Pack pack) {
        const u32 index = slices.start(owner) + i;
        if (index < slices.total) store(team.at(args.sources, team.rank(), index), pack);
      });
}

}  // namespace jitccl
