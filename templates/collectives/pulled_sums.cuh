#pragma once

#include "collectives/pieces.cuh"
#include "sync/outbox.cuh"

namespace jitccl {

/// Copies a block's stretch of the input to where peers will read it, unless they can reach it, and
/// waits until theirs are there. Returns false after a failure.
template <class T, class Input = PlainInput, int World>
JITCCL_DEVICE bool await_inputs(Team<World>& team, const CollectiveArgs& args, Stretch stretch) {
  if (!is_staged(args.sources)) return team.early_barrier();
  const auto input = Input::template of<T>(team, args);
  team.template each_of_first<Input::template kPacks<4>>(
      thread_count(), stretch.count, [&](u32 n) { return input.get(stretch.first + n); },
      [&](u32 n, Pack pack) {
        store(team.at(args.sources, team.rank(), stretch.first + n), pack);
      });
  const bool is_healthy = team.barrier(Phase::entry, Ordering::release);
  team.sync_block();  // Counting the call now frees its registers.
  return is_healthy;
}

/// The all-reduce of a block's stretch, which the ranks own in Stripes. Each reads its packs of
/// every input, and publishes their results in its outbox. A result also says that its inputs have
/// been read, so nothing needs a fence.
template <class T, class Op, int World, class Input = PlainInput>
class PulledSums {
 public:
  JITCCL_DEVICE PulledSums(Team<World>& team, const CollectiveArgs& args, Stretch stretch)
      : team_(team), args_(args), stretch_(stretch), outbox_(team, args.sinks) {}

  /// Publishes this rank's results, and calls `use()`, which must await those of the whole stretch.
  template <class Use>
  JITCCL_DEVICE void run(Use use) {
    if (!await_inputs<T, Input>(team_, args_, stretch_)) return;
    team_.announce_exit();
    const u32 rows = Owners::rows_of(stretch_.count);
    const auto pack_of = [&](u32 row) { return Owners::pack_of({team_.rank(), row}); };
    team_.template each_of_first<kRowsInFlight<World>>(
        thread_count(), rows,
        [&](u32 row) {
          // Padding loads a pack that exists, and drops it.
          const u32 n = pack_of(row) < stretch_.count ? pack_of(row) : 0;
          return load_from_each_rank(team_, args_.sources, stretch_.first + n);
        },
        [&](u32 row, const Packs<World>& terms) {
          if (pack_of(row) >= stretch_.count) return;
          outbox_.publish(row, result_of<T, Op>(args_, stretch_.first + pack_of(row), terms));
        });
    outbox_.turn(rows);
    team_.await_exits();
    team_.sync_block();
    use();
  }

  // The result for pack n of the stretch is `await(n, peek(n))`.
  [[nodiscard]] JITCCL_DEVICE Pack peek(u32 n) const {
    return outbox_.peek(Owners::owner_of(n).peer, Owners::owner_of(n).row);
  }
  [[nodiscard]] JITCCL_DEVICE Pack await(u32 n, Pack peeked) const {
    return outbox_.await(Owners::owner_of(n).peer, Owners::owner_of(n).row, peeked);
  }

 private:
  using Owners = Stripes<World>;

  Team<World>& team_;
  const CollectiveArgs& args_;
  Stretch stretch_;
  Outbox<World, kKeepsEveryBit<T>> outbox_;
};

}  // namespace jitccl
