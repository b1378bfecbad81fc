#pragma once

#include "collectives/group_by_expert.cuh"
#include "collectives/token_routes.cuh"
#include "collectives/token_tiles.cuh"

namespace jitccl {

/// Sends each token through staging memory, once to every rank that has one of its experts. If it
/// `Writes`, the sender stores a copy with each such rank. Otherwise it keeps one, which they read.
template <int World, bool Writes>
class Dispatch {
 public:
  JITCCL_DEVICE Dispatch(Team<World>& team, const DispatchArgs& args)
      : team_(team), args_(args), routes_(team, args), tiles_(team, args) {}

  JITCCL_DEVICE void run() {
    tiles_.pipeline.run([&](Piece piece) { send(piece); }, [&](Piece piece) { receive(piece); });
  }

 private:
  using Tiles = TokenTiles<World, Writes, Writes ? World : 1>;
  using Data = Packs<kTileDepth>;

  [[nodiscard]] JITCCL_DEVICE bool is_routing(TileLane at) const {
    return args_.sends_routing && at.part == 0;
  }

  /// The payload that a tile belongs to, and the token's tile at which that starts.
  struct Part {
    Payload payload;
    u32 first_tile;
  };
  [[nodiscard]] JITCCL_DEVICE Part part_of(TileLane at) const {
    const u32 first = args_.sends_routing ? 1 : 0;
    const u32 second = first + args_.payloads[0].tiles;
    const Part tokens{args_.payloads[0], first};
    const Part scales{args_.payloads[1], second};
    if (at.part < second) return tokens;
    return scales;
  }

  /// A bit for each rank that needs a tile. All need the routing, to learn which slots are empty.
  [[nodiscard]] JITCCL_DEVICE u32 receivers_of(TileLane at) const {
    return is_routing(at) ? TokenRoutes<World>::kEveryRank : routes_.receivers_of(at.token);
  }

  /// Calls `work(depth)` for those of the thread's packs that the tile has.
  template <class Work>
  JITCCL_DEVICE void each_depth(TileLane at, Work work) const {
    const Part part = part_of(at);
    const u32 packs = ceil_div(part.payload.row_bytes, kPackBytes);
#pragma unroll
    for (u32 depth = 0; depth < kTileDepth; ++depth) {
      const bool exists = is_routing(at) ? depth == 0 && at.lane < args_.top_k
                                         : at.column(depth, part.first_tile) < packs;
      if (exists) work(depth);
    }
  }

  JITCCL_DEVICE void send(Piece piece) const {
    const auto copies_of = [&](TileLane at) -> u32 {
      return Writes ? receivers_of(at) : is_routing(at) || at.token < args_.tokens;
    };
    tiles_.template each<1, kTileLanes>(piece, copies_of, [&](TileLane at, u32 receivers) {
      Data data = {};
      if (is_routing(at) && at.lane < args_.top_k) {
        data.of[0] = routes_.sent(at.token * args_.top_k + at.lane).packed();
      } else if (!is_routing(at) && receivers != 0) {
        const Part part = part_of(at);
        const auto row = row_of<u8>(part.payload.input, at.token, part.payload.row_bytes);
        each_depth(at, [&](u32 k) { data.of[k] = row.get(at.column(k, part.first_tile)); });
      }
#pragma unroll 1
      for (u32 turn = 0; turn < (Writes ? World : 1); ++turn) {
        const auto peer = static_cast<int>(Writes ? (turn + at.tile + team_.rank()) % World : 0);
        if ((receivers >> peer & 1) == 0) continue;
        Pack* const to = tiles_.staged(piece, at.tile, team_.rank(), peer) + at.lane;
        each_depth(at, [&](u32 k) { store(to + k * kTileLanes, data.of[k]); });
      }
    });
    tiles_.announce(piece, [&](TileLane to) { return (receivers_of(to) >> to.peer & 1) != 0; });
  }

  JITCCL_DEVICE void receive(Piece piece) const {
    struct Arrival {
      Data data;
      bool is_there;
    };
    tiles_.template each<World, kTileLanes>(
        piece,
        [&](TileLane from) {
          Arrival arrival = {{}, Tiles::is_among(from.peer, tiles_.senders(piece, from.tile))};
          if (!arrival.is_there) return arrival;
          const Pack* const at =
              tiles_.staged(piece, from.tile, from.peer, team_.rank()) + from.lane;
          each_depth(from, [&](u32 k) { arrival.data.of[k] = load(at + k * kTileLanes); });
          return arrival;
        },
        [&](TileLane from, const Arrival& arrival) {
          if (!arrival.is_there) return;
          is_routing(from) ? keep_routing(from, arrival.data.of[0]) : keep(from, arrival.data);
        });
  }

  JITCCL_DEVICE void keep_routing(TileLane from, Pack routing) const {
    if (from.lane >= args_.top_k) return;
    routes_.keep(tiles_.entries_of(from) + from.lane, Route::of(routing));
  }

  JITCCL_DEVICE void keep(TileLane from, const Data& data) const {
    const Part part = part_of(from);
    routes_.each_row(tiles_.slot_of(from), part.payload, [&](const Span<u8>& to) {
      each_depth(from, [&](u32 k) { to.put(from.column(k, part.first_tile), data.of[k]); });
    });
  }

  Team<World>& team_;
  const DispatchArgs& args_;
  TokenRoutes<World> routes_;
  Tiles tiles_;
};

}  // namespace jitccl
