#pragma once

#include "collectives/elements.cuh"
#include "gemm/tiles.cuh"

namespace jitccl::gemm {

struct NoUserEpilogue {
  static JITCCL_DEVICE float apply(float x, i64 /*i*/, const Slots& /*arguments*/) { return x; }
};

/// A pack of a tile.
struct Spot {
  u32 staged;  ///< Its offset in the copy that the main loop left in shared memory.
  u32 column;  ///< In packs, as is the next.
  u64 index;   ///< In its shard of the product.
};

/// What a prologue and an epilogue work with. They run on the main loop's `EpilogueWarps`, which is
/// the first threads of the block.
template <class Loop, class Ranks, int World, class UserEpilogue>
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

  JITCCL_DEVICE Job(const GemmArgs& arguments, Ranks& ranks, u32 first_shard, bool spreads)
      : args(arguments), team(ranks), order(arguments, first_shard, spreads) {}

  [[nodiscard]] JITCCL_DEVICE u32 rank() const { return args.team.rank; }
  /// Where a shard of the product starts.
  [[nodiscard]] JITCCL_DEVICE u64 start_of(u32 shard) const {
    return u64{shard * args.shard_rows} * (args.n / kCount);
  }

  /// The main loop hands a tile over in strips. This calls `work(strip)` for each.
  template <class Work>
  static JITCCL_DEVICE void each_strip(Tile tile, Work work) {
#pragma unroll 1
    for (u32 done = 0; done < Shape::kN; done += Loop::kStrip, tile.column += Loop::kStrip)
      work(tile);
  }

  /// Calls `put(spot, get(spot))` for this thread's share of a strip, with `Batch` gets in flight.
  template <int Batch, class Get, class Put>
  JITCCL_DEVICE void each_pack(const Tile& tile, Get get, Put put) const {
    constexpr u32 kAcross = Loop::kStrip / kCount;
    const u32 end = tile.rows * kAcross;
    const auto spot = [&](u32 n) {
      const u32 column = tile.column / kCount + n % kAcross;
      return Spot{swizzled<Loop::kStrip * sizeof(T)>(n / kAcross, n % kAcross), column,
                  u64{tile.row + n / kAcross} * (args.n / kCount) + column};
    };
    const auto exists = [&](u32 n) { return n < end && spot(n).column < args.n / kCount; };
#pragma unroll 1
    for (u32 first = thread_index(); first < end; first += Batch * EpilogueWarps::kThreads) {
      // Without a value on every path, these would keep their registers through the main loop.
      decltype(get(Spot{})) values[Batch] = {};
#pragma unroll
      for (u32 k = 0, n = first; k < Batch; ++k, n += EpilogueWarps::kThreads) {
        if (exists(n)) values[k] = get(spot(n));
      }
#pragma unroll
      for (u32 k = 0, n = first; k < Batch; ++k, n += EpilogueWarps::kThreads) {
        if (exists(n)) put(spot(n), values[k]);
      }
    }
  }

  /// The sum of partial products, in rank order, with the bias and the user's epilogue. To the
  /// user's epilogue it is pack `index`.
  template <int Parts>
  [[nodiscard]] JITCCL_DEVICE Pack finish(const Packs<Parts>& parts, Spot at, u64 index) const {
    if (Parts == 1 && kSame<UserEpilogue, NoUserEpilogue> && args.bias == nullptr)
      return parts.of[0];
    constexpr u32 kNothing = 0x80008000;  // Adding -0 keeps even the sign of a zero.
    Elements<T> values =
        Elements<T>::of(args.bias != nullptr ? load(args.bias + at.column)
                                             : Pack{{kNothing, kNothing, kNothing, kNothing}});
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const float sum =
          fold<Sum, Parts>([&](int part) { return Elements<T>::of(parts.of[part]).at[k]; });
      values.at[k] = UserEpilogue::apply(sum + values.at[k], static_cast<i64>(index * kCount + k),
                                         args.arguments);
    }
    return values.rounded();
  }

  const GemmArgs& args;
  Ranks& team;
  const TileOrder<Shape, World> order;

 private:
  static constexpr int kCount = Elements<T>::kCount;
};

}  // namespace jitccl::gemm
