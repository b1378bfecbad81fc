#pragma once

#include "collectives/token_tiles.cuh"

namespace jitccl {

/// Returns the experts' results to the tokens' ranks, which add them in rank order. If it `Writes`,
/// a result is stored with the token's rank. Otherwise that rank reads it.
template <class T, int World, bool Writes>
class Combine {
 public:
  JITCCL_DEVICE Combine(Team<World>& team, const CombineArgs& args)
      : tiles(team, args), team_(team), args_(args) {}

  JITCCL_DEVICE void run_staged() {
    tiles.pipeline.run(
        [&](Piece piece) {
          announce(piece);
          stage(piece);
        },
        [&](Piece piece) {
          add(piece, [&](TileLane at, int sender) {
            return tiles.staged(piece, at.tile, sender, team_.rank()) + at.lane;
          });
        });
  }

  JITCCL_DEVICE void announce(Piece piece) const {
    tiles.announce(piece, [&](TileLane to) { return has_result(to); });
  }

  /// `term(place, sender)` is the address of a rank's term.
  template <class Term>
  JITCCL_DEVICE void add(Piece piece, Term term) const {
    struct Terms {
      Packs<World> packs;
      bool has_any;
    };
    // A rank with no result stands in as -0, which changes no sum.
    constexpr u32 kNothing = kSame<T, f32> ? 0x80000000 : 0x80008000;
    tiles.template each<1, kTilePacks, kRowsInFlight<World>>(
        piece,
        [&](TileLane at) {
          const u64 senders = at.column(0) < row_packs() ? tiles.senders(piece, at.tile) : 0;
          return Terms{from_each_rank<World>([&](int rank) {
                         return Tiles::is_among(rank, senders)
                                    ? load_once(term(at, rank))
                                    : Pack{{kNothing, kNothing, kNothing, kNothing}};
                       }),
                       senders << (64 - 8 * World) != 0};
        },
        [&](TileLane at, const Terms& terms) {
          if (at.token < args_.tokens) {
            row_of<Unit>(args_.output, at.token, args_.experts.row_bytes)
                .put(at.column(0),
                     terms.has_any ? reduce_in_rank_order<T, Sum>(terms.packs) : Pack{});
          } else if (terms.has_any) {
            team_.waiter().fail(Failure::lost_token, team_.rank());
          }
        });
  }

  [[nodiscard]] JITCCL_DEVICE u32 row_packs() const {
    return ceil_div(args_.experts.row_bytes, kPackBytes);
  }

  using Tiles = TokenTiles<World, Writes, World>;
  Tiles tiles;

 private:
  using Unit = UnitOf<sizeof(T)>::Type;

  [[nodiscard]] JITCCL_DEVICE bool has_result(TileLane to) const {
    int all = -1;
#pragma unroll 2
    for (u32 k = 0; k < args_.top_k; ++k) all &= load(args_.routing + tiles.entries_of(to) + k);
    return all != -1;
  }

  JITCCL_DEVICE void stage(Piece piece) const {
    const ExpertSumArgs& experts = args_.experts;
    tiles.template each<World, kTileLanes>(
        piece, [&](TileLane to) { return has_result(to); },
        [&](TileLane to, bool is_there) {
          if (!is_there) return;
          const u32 slot = tiles.slot_of(to);
          const u32 first = to.column(0);
          const u32 tile_end = (to.part + 1) * kTilePacks;
          const u32 end = tile_end < row_packs() ? tile_end : row_packs();
          Pack* const staged = tiles.staged(piece, to.tile, team_.rank(), to.peer);
          const auto send = [&](u32 i, Pack pack) { store(staged + i % kTilePacks, pack); };
          if (experts.rows == nullptr) {
            const auto row = row_of<Unit>(experts.results, slot, experts.row_bytes);
            take_batch<kTileDepth>(first, kTileLanes, end, [&](u32 i) { return row.get(i); }, send);
            return;
          }
#pragma unroll 1
          for (u32 i = first; i < end; i += kTileLanes) {
            send(i, weighted_sum<T, 3>(team_, experts, slot, i));
          }
        });
  }

  Team<World>& team_;
  const CombineArgs& args_;
};

}  // namespace jitccl
