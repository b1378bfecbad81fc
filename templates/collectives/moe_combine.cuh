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

  JITCCL_DEVICE void send(Piece piece) const {
    const auto experts_of = [&](TileLane to) { return results_.experts_of(tiles_.slot_of(to)); };
    tiles_.announce(piece, [&](TileLane to) { return experts_of(to) != 0; });
    tiles_.template each<World, kTileLanes>(piece, experts_of, [&](TileLane to, u32 experts) {
      if (experts == 0) return;
      const u32 slot = tiles_.slot_of(to);
      const u32 tile_end = (to.part + 1) * kTilePacks;
      const u32 end = tile_end < results_.row_packs() ? tile_end : results_.row_packs();
      Pack* const staged = tiles_.staged(piece, to.tile, team_.rank(), to.peer);
      const auto put = [&](u32 i, Pack pack) { store(staged + i % kTilePacks, pack); };
      if (!results_.is_grouped()) {
        const auto row = results_.row(slot);
        take_batch<kTileDepth>(
            to.column(0), kTileLanes, end, [&](u32 i) { return row.get(i); }, put);
        return;
      }
#pragma unroll 1
      for (u32 i = to.column(0); i < end; i += kSumDepth * kTileLanes) {
        const auto sums = weighted_sums<T, 1, kSumDepth>(team_, args_.experts, slot, experts, i);
#pragma unroll
        for (u32 k = 0; k < kSumDepth; ++k) put(i + k * kTileLanes, sums.of[k]);
      }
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
