#pragma once

#include "collectives/elements.cuh"
#include "gemm/scales.cuh"

namespace jitccl::gemm {

struct NoUserEpilogue {
  static JITCCL_DEVICE float apply(float x, i64 /*i*/, const Slots& /*arguments*/) { return x; }
};

/// Both dtypes of a product have this many elements in a pack.
inline constexpr u32 kPackElements = 8;

/// A pack of a tile.
struct Spot {
  u32 staged;  ///< Its offset in the copy that the main loop left in shared memory.
  u32 row;     ///< In its shard.
  u32 weight_column;
  u32 count;    ///< Its elements. The last of a row may have fewer than a whole pack's.
  u64 element;  ///< Where it starts in its shard of the product.
  u64 index;    ///< The same in packs, if rows are whole packs.
};

/// Some elements of a matrix, as a pack. Unless they are `Whole`, they need no alignment.
template <bool Whole>
struct Run {
  JITCCL_DEVICE Run(const Pack* matrix, u64 element, u32 size)
      : first(const_cast<u16*>(reinterpret_cast<const u16*>(matrix)) + element), count(size) {}

  [[nodiscard]] JITCCL_DEVICE Pack get() const {
    if constexpr (Whole) return load(reinterpret_cast<const Pack*>(first));
    Pack pack = {};
#pragma unroll
    for (u32 k = 0; k < kPackElements; ++k) {
      if (k < count) pack.word[k / 2] |= u32{load(first + k)} << k % 2 * 16;
    }
    return pack;
  }
  JITCCL_DEVICE void put(Pack pack) const {
    if constexpr (Whole) {
      store(reinterpret_cast<Pack*>(first), pack);
    } else {
#pragma unroll
      for (u32 k = 0; k < kPackElements; ++k) {
        if (k < count) store(first + k, static_cast<u16>(pack.word[k / 2] >> k % 2 * 16));
      }
    }
  }

  u16* first;
  u32 count;
};

/// What a prologue and an epilogue work with. They run on the main loop's `EpilogueWarps`, which is
/// the first threads of the block. No tile lies in two of the product's `Shards`.
template <class Loop, class Ranks, int World, class UserEpilogue, int Shards = World>
class Job {
 public:
  using EpilogueWarps = Loop::EpilogueWarps;
  using Shape = Loop::Shape;
  using T = Loop::Output;
  static constexpr int kWorld = World;
  static constexpr u32 kInputBytes = sizeof(typename Loop::Input);

  /// How many packs to take at a time if each needs `Loads` from memory. Each has its own copy of
  /// the user's epilogue's code.
  template <int Loads>
  static constexpr int kBatch =
      !kSame<UserEpilogue, NoUserEpilogue> ? (Loads == 0 || Loads > 3 ? 1 : 2)
      : Loads == 0                         ? 4
      : Loads > 4                          ? 2
                                           : 8 / (Loads + !Loads);

  using Order = TileOrder<Shape, Shards>;

  JITCCL_DEVICE Job(const GemmArgs& arguments, Ranks& ranks, const Order& tiles)
      : args(arguments), team(ranks), order(tiles) {}

  [[nodiscard]] JITCCL_DEVICE u32 rank() const { return args.team.rank; }
  [[nodiscard]] JITCCL_DEVICE u64 packs_in(u32 rows) const {
    return u64{rows} * (args.n / kPackElements);
  }
  /// Where a shard of the product starts, in packs and in elements.
  [[nodiscard]] JITCCL_DEVICE u64 start_of(u32 shard) const {
    return packs_in(shard * args.shard_rows);
  }
  [[nodiscard]] JITCCL_DEVICE u64 first_element_of(u32 shard) const {
    return u64{shard * args.shard_rows} * args.n;
  }

  /// The main loop hands a tile over in strips. This calls `work(strip)` for each.
  template <class Work>
  static JITCCL_DEVICE void each_strip(const Tile& tile, Work work) {
#pragma unroll 1
    for (u32 done = 0; done < Shape::kN; done += Loop::kStrip) {
      work(Tile{tile.shard, tile.row, tile.column + done, tile.rows,
                clipped(done, Loop::kStrip, tile.columns), tile.weight_column + done});
    }
  }

  /// A thread keeps to one column of packs, and takes every so many rows of it.
  static constexpr u32 kAcross = Loop::kStrip / kPackElements;
  static constexpr u32 kDown = EpilogueWarps::kThreads / kAcross;

  /// Calls `put(spot, get(spot))` for this thread's share of a strip's rows from `top` on, with
  /// `Batch` gets in flight.
  template <int Batch, class Get, class Put>
  JITCCL_DEVICE void each_pack(const Tile& tile, Get get, Put put, u32 top = 0) const {
    const u32 pack = thread_index() % kAcross;
    const u32 count = clipped(pack * kPackElements, kPackElements, tile.columns);
    if (count == 0 || thread_index() >= kDown * kAcross) return;
    const auto spot = [&](u32 row) {
      return Spot{swizzled<Loop::kStagedRowBytes>(row, pack),
                  tile.row + row,
                  tile.weight_column + pack * kPackElements,
                  count,
                  u64{tile.row + row} * args.n + (tile.column + pack * kPackElements),
                  packs_in(tile.row + row) + (tile.column / kPackElements + pack)};
    };
#pragma unroll 1
    for (u32 first = top + thread_index() / kAcross; first < tile.rows; first += Batch * kDown) {
      take_batch<Batch>(
          first, kDown, tile.rows, [&](u32 row) { return get(spot(row)); },
          [&](u32 row, const decltype(get(Spot{}))& value) { put(spot(row), value); });
    }
  }

  /// The sum of partial products, in rank order, with the bias.
  template <bool Whole, int Parts>
  [[nodiscard]] JITCCL_DEVICE Elements<T> biased(const Packs<Parts>& parts, Spot at) const {
    constexpr u32 kNothing = 0x80008000;  // Adding -0 keeps even the sign of a zero.
    Elements<T> values = Elements<T>::of(
        args.bias != nullptr ? Run<Whole>(args.bias, at.weight_column, at.count).get()
                             : Pack{{kNothing, kNothing, kNothing, kNothing}});
#pragma unroll
    for (u32 k = 0; k < kPackElements; ++k) {
      values.at[k] +=
          fold<Sum, Parts>([&](int part) { return Elements<T>::of(parts.of[part]).at[k]; });
    }
    return values;
  }

  /// That with the user's epilogue, to which its first element is number `index`.
  template <bool Whole = true, int Parts>
  [[nodiscard]] JITCCL_DEVICE Pack finish(const Packs<Parts>& parts, Spot at, u64 index) const {
    if (Parts == 1 && kSame<UserEpilogue, NoUserEpilogue> && args.bias == nullptr)
      return parts.of[0];
    Elements<T> values = biased<Whole>(parts, at);
#pragma unroll
    for (u32 k = 0; k < kPackElements; ++k) {
      if (!Whole && k >= at.count) continue;
      values.at[k] = UserEpilogue::apply(values.at[k], static_cast<i64>(index + k), args.arguments);
    }
    return values.rounded();
  }

  const GemmArgs& args;
  Ranks& team;
  const Order order;
};

}  // namespace jitccl::gemm
