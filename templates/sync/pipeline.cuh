#pragma once

#include "collectives/span.cuh"
#include "sync/mailbox.cuh"

namespace jitccl {

/// The loads that a thread has in flight where it only copies.
inline constexpr int kPacksInFlight = 5;

struct Piece {
  u32 number;  ///< In the message.
  u32 slot;    ///< The index of its staging memory.
};

/// Passes a message of any length through staging memory in one launch. The message is cut into
/// pieces, which the blocks take in turn. A piece goes through a few stages, with a barrier between
/// each two, and a block works on a piece of each stage in one step.
///
/// A barrier's fence takes microseconds. So the block's last wave does nothing else, and passes the
/// barrier for one step while the others work on the next.
template <int World>
class Pipeline {
 public:
  /// A piece has up to `rows` in each column of its staging memory, which are laid out as Cells.
  JITCCL_DEVICE Pipeline(Team<World>& team, u32 pieces, u32 rows)
      : team_(team),
        rows_(rows),
        // Even a block with no data hears from its peers.
        count_(pieces > team.block() ? ceil_div(pieces - team.block(), team.blocks()) : 1) {}

  /// Calls each of `stages` with each of the block's pieces.
  template <class... Stages>
  JITCCL_DEVICE void run(Stages... stages) {
    const u32 steps = count_ + kLag * (sizeof...(Stages) - 1);
#pragma unroll 1
    for (u32 step = 0;; ++step) {
      // A single piece leaves every other step idle, and nothing follows the last barrier but one.
      if (step != 0 && step + 1 < steps && (count_ > 1 || step % kLag == 1)) {
        const u32 earlier = (step - 1) / (count_ > 1 ? 1 : kLag);
        const Phase later = earlier % 2 == 1 ? Phase::exit : Phase::last;
        team_.trade_flags(earlier == 0 ? Phase::entry : later, Ordering::release,
                          team_.lane_in_last_wave());
      }
      u32 turn = step + kLag;
      (run_stage(stages, turn -= kLag), ...);
      if (step + 1 == steps) return;
      const Timed timed(team_.args(), Activity::wait);
      if (!team_.vote()) return;
    }
  }

  /// As `Team::each`, within a piece.
  template <int Batch, class Get, class Put>
  JITCCL_DEVICE void each(u32 count, Get get, Put put) const {
    const u32 workers = thread_count() - (thread_count() > kWaveSize ? kWaveSize : 0);
    team_.template each_of_first<Batch>(workers, count, get, put);
  }

  /// Calls `put(cell, get(cell))` for `rows` of each peer.
  template <int Batch = kPacksInFlight, class Get, class Put>
  JITCCL_DEVICE void each_cell(u32 rows, Get get, Put put) const {
    each<Batch>((World - 1) * ceil_div(rows, kRowGroup) * kRowGroup,
                [&](u32 n) { return get(Cells<World>::at(n, team_.rank())); },
                [&](u32 n, Pack pack) { put(Cells<World>::at(n, team_.rank()), pack); });
  }

  /// Pack `index` of the piece's staging memory, on rank `peer`.
  [[nodiscard]] JITCCL_DEVICE Pack* at(const Window& staging, int peer, Piece piece,
                                       u32 index) const {
    return team_.at(staging, peer, piece.slot * rows_ * Cells<World>::kColumns + index);
  }

  JITCCL_DEVICE void send(const Window& staging, Piece piece, Cell to, Pack pack) const {
    store(at(staging, to.peer, piece, Cells<World>::slot(to.row, team_.rank(), to.peer)), pack);
  }
  [[nodiscard]] JITCCL_DEVICE Pack received(const Window& staging, Piece piece, Cell from) const {
    const int own = team_.rank();
    return load(at(staging, own, piece, Cells<World>::slot(from.row, from.peer, own)));
  }
  /// What every peer has sent in a row, in rank order, with `own` in this rank's place.
  [[nodiscard]] JITCCL_DEVICE Packs<World> received_with(const Window& staging, Piece piece,
                                                         u32 row, Pack own) const {
    const Pack* const first = at(staging, team_.rank(), piece, Cells<World>::first_slot(row));
    Packs<Cells<World>::kColumns> peers = {};
#pragma unroll
    for (u32 column = 0; column != World - 1; ++column) {
      peers.of[column] = load(first + column * kRowGroup);
    }
    return with_own<World>(peers, own, team_.rank());
  }

 private:
  static constexpr u32 kLag = kPipelineSlots / 2;  ///< The steps from one stage to the next.

  template <class Stage>
  JITCCL_DEVICE void run_stage(Stage stage, u32 turn) const {
    if (turn >= count_) return;
    stage(Piece{turn * team_.blocks() + team_.block(),
                turn % kPipelineSlots * team_.blocks() + team_.block()});
  }

  Team<World>& team_;
  u32 rows_;
  u32 count_;  ///< The block's pieces.
};

/// A pipeline whose rows are the packs of a launch's buffer, or of each of its parts.
template <int World>
class RowPipeline : public Pipeline<World> {
 public:
  JITCCL_DEVICE RowPipeline(Team<World>& team, const CollectiveArgs& args)
      : Pipeline<World>(team, ceil_div(ceil_div(args.bytes, kPackBytes), args.step_rows),
                        args.step_rows),
        args_(args) {}

  [[nodiscard]] JITCCL_DEVICE Stretch rows_of(Piece piece) const {
    return Stretch::of(ceil_div(args_.bytes, kPackBytes), args_.step_rows, piece.number);
  }

 private:
  const CollectiveArgs& args_;
};

}  // namespace jitccl
