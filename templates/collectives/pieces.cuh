#pragma once

// Steps that several algorithms take.

#include "collectives/reduce.cuh"
#include "collectives/span.cuh"

namespace jitccl {

/// How many rows of World packs a thread loads before it uses the first: up to 8 loads in flight.
template <int World>
inline constexpr int kRowsInFlight = World <= 4 ? 2 : 1;

/// Whether a window is workspace, which data has to be copied into or out of.
JITCCL_DEVICE bool is_staged(const Window& window) { return window.bank_packs != 0; }

/// Where a reduction's terms come from: the caller's input as it is.
struct PlainInput {
  /// The packs to ask for at once, where there are registers for so many loads.
  template <int Loads>
  static constexpr int kPacks = Loads;

  template <class T, int World>
  static JITCCL_DEVICE SpanOf<T> of(Team<World>& /*team*/, const CollectiveArgs& args) {
    return {args.input, args.bytes};
  }
  /// One pack, for a norm that knows its row and column.
  template <class T, int World, class Args, class Rows, class Spot>
  static JITCCL_DEVICE Pack at(Team<World>& /*team*/, const Args& /*args*/, Rows input, Spot spot) {
    return input.get(spot.index);
  }
};

/// The ranks own a stretch's packs in turn, a group of rows at a time.
template <int World>
struct Stripes {
  static JITCCL_DEVICE Cell owner_of(u32 n) {
    return {static_cast<int>(n / kRowGroup % World), n / kTurn * kRowGroup + n % kRowGroup};
  }
  static JITCCL_DEVICE u32 pack_of(Cell cell) {
    return cell.row / kRowGroup * kTurn + cell.peer * kRowGroup + cell.row % kRowGroup;
  }
  /// The rows of each owner, padding included.
  static JITCCL_DEVICE u32 rows_of(u32 count) { return ceil_div(count, kTurn) * kRowGroup; }

  static constexpr u32 kTurn = World * kRowGroup;
};

/// A message cut into one slice a rank. The last slices may be short, or empty.
struct Slices {
  JITCCL_DEVICE Slices(u32 packs, int world) : total(packs), size(ceil_div(packs, world)) {}

  [[nodiscard]] JITCCL_DEVICE u32 start(int rank) const { return rank * size; }
  [[nodiscard]] JITCCL_DEVICE u32 count(int rank) const {
    return Stretch::of(total, size, rank).count;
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
    // Ranks start at different peers, and so do neighbouring blocks, which keeps all links busy.
    // With 5 or 7 the last slice is the first again, harmlessly.
    const int start = team.rank() + first + (kAtOnce < World ? team.block() % 2 * kAtOnce : 0);
    const auto owner = [&](int k) { return (start + k) % World; };
    team.template each<InFlight / kAtOnce>(
        slices.size,
        [&](u32 i) { return from_each_rank<kAtOnce>([&](int k) { return get(owner(k), i); }); },
        [&](u32 i, const Packs<kAtOnce>& packs) {
#pragma unroll
          for (int k = 0; k < kAtOnce; ++k) put(owner(k), i, packs.of[k]);
        });
  }
}

/// The window is not staged.
template <int World>
JITCCL_DEVICE void store_on_each_rank(const Window& window, u32 index, Pack pack) {
#pragma unroll
  for (int rank = 0; rank < World; ++rank) store(window.base[rank] + index, pack);
}

/// Every rank's pack `index` of a window that is not staged.
template <int World>
JITCCL_DEVICE Packs<World> load_directly(const Window& window, u32 index) {
  return from_each_rank<World>([&](int rank) { return load(window.base[rank] + index); });
}

/// Every rank's pack `index` of a window.
template <int World>
JITCCL_DEVICE Packs<World> load_from_each_rank(Team<World>& team, const Window& window, u32 index) {
  return from_each_rank<World>([&](int rank) { return load(team.at(window, rank, index)); });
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
