#pragma once

#include "collectives/group_by_expert.cuh"
#include "collectives/token_tiles.cuh"

namespace jitccl {

/// Sends each token once to every rank that has one of its experts. If it `Writes`, the sender
/// stores a copy with each such rank. Otherwise it keeps one copy, which they read.
template <int World, bool Writes>
class Dispatch {
 public:
  JITCCL_DEVICE Dispatch(Team<World>& team, const DispatchArgs& args)
      : team_(team), args_(args), tiles_(team, args) {}

  JITCCL_DEVICE void run() {
    tiles_.pipeline.run([&](Piece piece) { send(piece); }, [&](Piece piece) { receive(piece); });
    if (args_.sends_routing && args_.rows != nullptr && is_last_to_arrive(team_)) {
      group_by_expert(team_, args_);
    }
  }

 private:
  using Tiles = TokenTiles<World, Writes, Writes ? World : 1>;
  using Data = Packs<kTileDepth>;
  static constexpr u32 kEveryRank = (1U << World) - 1;

  [[nodiscard]] JITCCL_DEVICE bool is_routing(TileLane at) const {
    return args_.sends_routing && at.part == 0;
  }
  [[nodiscard]] JITCCL_DEVICE bool is_of(int rank, u32 id) const {
    return id >= args_.first_experts[rank] && id < args_.first_experts[rank + 1];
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

  /// Expert k of one of this rank's tokens. Beyond the tokens it is -1.
  [[nodiscard]] JITCCL_DEVICE i64 id_of(u32 token, u32 k) const {
    if (token >= args_.tokens) return -1;
    const u32 entry = token * args_.top_k + k;
    if (args_.has_wide_ids) return load(static_cast<const i64*>(args_.ids) + entry);
    return load(static_cast<const int*>(args_.ids) + entry);
  }

  /// A bit for each rank that needs a tile. All need the routing, to learn which slots are empty.
  [[nodiscard]] JITCCL_DEVICE u32 receivers_of(TileLane at) const {
    if (is_routing(at)) return kEveryRank;
    u32 ranks = 0;
#pragma unroll 1
    for (u32 k = 0; k < args_.top_k; ++k) {
      const auto id = static_cast<u32>(id_of(at.token, k));
      u32 owner = 1;
#pragma unroll
      for (int rank = 1; rank <= World; ++rank) {
        if (id >= args_.first_experts[rank]) owner = 1U << rank;
      }
      ranks |= owner;
    }
    return ranks & kEveryRank;
  }

  /// The lane's id and weight.
  [[nodiscard]] JITCCL_DEVICE Pack routing_of(TileLane at) const {
    const i64 id = at.lane < args_.top_k ? id_of(at.token, at.lane) : -1;
    if ((id < -1 || id >= args_.first_experts[World]) && team_.waiter().healthy()) {
      team_.waiter().fail(Failure::expert_id, team_.rank());
    }
    const bool has_weight = id != -1 && args_.received_weights != nullptr;
    const float weight = has_weight ? load(args_.weights + at.token * args_.top_k + at.lane) : 0;
    return {{static_cast<u32>(id), bit_cast<u32>(weight)}};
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
    tiles_.announce(piece, [&](TileLane to) { return (receivers_of(to) >> to.peer & 1) != 0; });
    tiles_.template each<1, kTileLanes>(
        piece,
        [&](TileLane at) {
          Data data = {};
          if (is_routing(at)) {
            data.of[0] = routing_of(at);
          } else if (at.token < args_.tokens) {
            const Part part = part_of(at);
            const auto row = row_of<u8>(part.payload.input, at.token, part.payload.row_bytes);
            each_depth(at, [&](u32 k) { data.of[k] = row.get(at.column(k, part.first_tile)); });
          }
          return data;
        },
        [&](TileLane at, const Data& data) {
          const u32 receivers =
              Writes ? receivers_of(at) : is_routing(at) || at.token < args_.tokens;
#pragma unroll 1
          for (u32 turn = 0; turn < (Writes ? World : 1); ++turn) {
            const auto peer =
                static_cast<int>(Writes ? (turn + at.tile + team_.rank()) % World : 0);
            if ((receivers >> peer & 1) == 0) continue;
            Pack* const to = tiles_.staged(piece, at.tile, team_.rank(), peer) + at.lane;
            each_depth(at, [&](u32 k) { store(to + k * kTileLanes, data.of[k]); });
          }
        });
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

  /// Other ranks' experts become -1.
  JITCCL_DEVICE void keep_routing(TileLane from, Pack routing) const {
    if (from.lane >= args_.top_k) return;
    const u32 entry = tiles_.entries_of(from) + from.lane;
    const bool is_own = is_of(team_.rank(), routing.word[0]);
    store(args_.received_ids + entry, is_own ? static_cast<int>(routing.word[0]) : -1);
    if (args_.received_weights != nullptr) {
      store(args_.received_weights + entry, is_own ? bit_cast<float>(routing.word[1]) : 0.0F);
    }
    if (args_.rows != nullptr && !is_own) store(args_.rows + entry, -1);
  }

  JITCCL_DEVICE void keep(TileLane from, const Data& data) const {
    const Part part = part_of(from);
    const Payload& payload = part.payload;
    // Turn 0 is for the output by source, and turn k + 1 for the row of the token's expert k.
#pragma unroll 1
    for (u32 turn = payload.by_source != nullptr ? 0 : 1;
         turn <= (payload.grouped != nullptr ? args_.top_k : 0); ++turn) {
      const u32 row =
          turn == 0 ? tiles_.slot_of(from) : load(args_.rows + tiles_.entries_of(from) + turn - 1);
      // This skips -1, and whatever a failed launch of the routing has left.
      if (turn != 0 && row >= args_.grouped_rows) continue;
      const auto to =
          row_of<u8>(turn == 0 ? payload.by_source : payload.grouped, row, payload.row_bytes);
      each_depth(from, [&](u32 k) { to.put(from.column(k, part.first_tile), data.of[k]); });
    }
  }

  Team<World>& team_;
  const DispatchArgs& args_;
  Tiles tiles_;
};

}  // namespace jitccl
