#pragma once

#include "collectives/expert_sum.cuh"
#include "collectives/pieces.cuh"
#include "sync/pipeline.cuh"

namespace jitccl {

/// One thread's place in a piece.
struct TileLane {
  /// The index within a row of this thread's pack number `depth`, if the row starts at
  /// `first_tile`.
  [[nodiscard]] JITCCL_DEVICE u32 column(u32 depth, u32 first_tile = 0) const {
    return (part - first_tile) * kTilePacks + depth * kTileLanes + lane;
  }

  u32 token;
  u32 part;  ///< Which of the token's tiles it is.
  u32 tile;  ///< In the piece.
  u32 lane;
  int peer;
};

/// Passes the tiles of all tokens through a Pipeline. Tiles go to the blocks in turn, alike on all
/// ranks, so a block needs only the same block of its peers, whatever the routing is.
///
/// For every tile, each rank tells each other with a flag whether it has that tile for it. A tile's
/// data waits in the receiver's memory if the sender `Writes`, and otherwise in the sender's. There
/// it has `Copies`: one for each rank, or one for all.
template <int World, bool Writes, int Copies>
class TokenTiles {
 public:
  JITCCL_DEVICE TokenTiles(Team<World>& team, const TileArgs& args)
      : pipeline(team,
                 ceil_div(args.capacity * args.token_tiles, args.piece_tiles * team.blocks()) *
                     team.blocks(),
                 0),
        team_(team),
        args_(args) {}

  /// Calls `put(place, get(place))` for `Lanes` threads of each of the piece's tiles, and that for
  /// each of `Peers` ranks. Neighbouring waves have different peers, which keeps all links busy.
  template <int Peers, u32 Lanes, int Batch = 1, class Get, class Put>
  JITCCL_DEVICE void each(Piece piece, Get get, Put put) const {
    const u32 first = (piece.number - team_.block()) * args_.piece_tiles + team_.block();
    const u32 all = args_.capacity * args_.token_tiles;
    const u32 left = first < all ? ceil_div(all - first, team_.blocks()) : 0;
    const auto place = [&](u32 n) {
      const u32 tile = n / Lanes / Peers;
      const u32 number = first + tile * team_.blocks();
      const u32 token = number / args_.token_tiles;
      return TileLane{token, number - token * args_.token_tiles, tile, n % Lanes,
                      static_cast<int>((n / Lanes + team_.rank()) % Peers)};
    };
    pipeline.template each<Batch>(
        (left < args_.piece_tiles ? left : args_.piece_tiles) * Peers * Lanes,
        [&](u32 n) { return get(place(n)); },
        [&](u32 n, const decltype(get(place(0)))& value) { put(place(n), value); });
  }

  /// Tells each peer `has(place)` for each tile.
  template <class Has>
  JITCCL_DEVICE void announce(Piece piece, Has has) const {
    each<World, 1>(piece, has, [&](TileLane to, bool is_there) {
      store(reinterpret_cast<u8*>(flags(piece, to.tile, to.peer)) + team_.rank(), u8{is_there});
    });
  }
  /// Byte r says whether rank r has the tile for this one. Those from World on are stale.
  [[nodiscard]] JITCCL_DEVICE u64 senders(Piece piece, u32 tile) const {
    return load(flags(piece, tile, team_.rank()));
  }
  static JITCCL_DEVICE bool is_among(int rank, u64 senders) {
    return (senders >> 8 * rank & 1) != 0;
  }

  /// The first pack of a tile in staging memory.
  [[nodiscard]] JITCCL_DEVICE Pack* staged(Piece piece, u32 tile, int sender, int receiver) const {
    const u32 copy = Copies == 1 ? 0 : Writes ? sender : receiver;
    return team_.at(args_.data, Writes ? receiver : sender,
                    ((piece.slot * args_.piece_tiles + tile) * Copies + copy) * kTilePacks);
  }

  /// The first of the top_k entries of a slot, in what is laid out by source rank.
  [[nodiscard]] JITCCL_DEVICE u32 entries_of(TileLane from) const {
    return slot_of(from) * args_.top_k;
  }
  [[nodiscard]] JITCCL_DEVICE u32 slot_of(TileLane from) const {
    return from.peer * args_.capacity + from.token;
  }

  Pipeline<World> pipeline;

 private:
  [[nodiscard]] JITCCL_DEVICE u64* flags(Piece piece, u32 tile, int rank) const {
    return reinterpret_cast<u64*>(team_.at(args_.flags, rank, 0)) +
           (piece.slot * args_.piece_tiles + tile);
  }

  Team<World>& team_;
  const TileArgs& args_;
};

}  // namespace jitccl
