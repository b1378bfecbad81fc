#pragma once

#include "collectives/expert_results.cuh"
#include "collectives/token_tiles.cuh"

namespace jitccl {

/// Returns the experts' results to the tokens' ranks through staging memory. If it `Writes`, a
/// result is stored with the token's rank. Otherwise that rank reads it.
template <class T, int World, bool Writes>
class Combine {
 public:
  JITCCL_DEVICE Combine(Team<World>& team, const CombineArgs& args)
      : team_(team), args_(args), results_(team, args), tiles_(team, args) {}

  JITCCL_DEVICE void run() {
    tiles_.pipeline.run([&](Piece piece) { send(piece); }, [&](Piece piece) { add(piece); });
  }

 private:
  using Tiles = TokenTiles<World, Writes, World>;
  using Results = ExpertResults<T, World>;
  /// The packs of a weighted sum that a thread works on at once.
  static constexpr u32 kSumDepth = 2;
  static constexpr u32 kSumLanes = kTilePacks / kSumDepth;

  JITCCL_DEVICE void send(Piece piece) const {
    const auto experts_of = [&](TileLane to) { return results_.experts_of(tiles_.slot_of(to)); };
    tiles_.announce(piece, [&](TileLane to) { return experts_of(to) != 0; });
    const auto put = [&](TileLane to, u32 pack, Pack value) {
      store(tiles_.staged(piece, to.tile, team_.rank(), to.peer) + pack, value);
    };
    if (results_.is_grouped()) {
      tiles_.template each<World, kSumLanes>(piece, experts_of, [&](TileLane to, u32 experts) {
        if (experts == 0 || to.column(0) >= results_.row_packs()) return;
        const auto sums = weighted_sums<T, 1, kSumDepth>(team_, args_.experts, tiles_.slot_of(to),
                                                         experts, to.column(0));
#pragma unroll
        for (u32 k = 0; k < kSumDepth; ++k) put(to, to.lane + k * kSumLanes, sums.of[k]);
      });
      return;
    }
    tiles_.template each<World, kTileLanes>(piece, experts_of, [&](TileLane to, u32 experts) {
      const auto row = results_.row(tiles_.slot_of(to));
      take_batch<kTileDepth>(
          to.column(0), kTileLanes, experts != 0 ? results_.row_packs() : 0,
          [&](u32 i) { return row.get(i); },
          [&](u32 i, Pack pack) { put(to, i % kTilePacks, pack); });
    });
  }

  JITCCL_DEVICE void add(Piece piece) const {
    tiles_.template each<1, kTilePacks, kRowsInFlight<World>>(
        piece,
        [&](TileLane at) {
          const bool exists = at.column(0) < results_.row_packs();
          const u64 senders = exists ? tiles_.senders(piece, at.tile) : 0;
          return Results::terms(
              [&](int rank) { return Tiles::is_among(rank, senders); },
              [&](int rank) {
                return load_once(tiles_.staged(piece, at.tile, rank, team_.rank()) + at.lane);
              });
        },
        [&](TileLane at, const Results::Terms& terms) {
          results_.keep_sum(at.token, at.column(0), terms);
        });
  }

  Team<World>& team_;
  const CombineArgs& args_;
  Results results_;
  Tiles tiles_;
};

}  // namespace jitccl
