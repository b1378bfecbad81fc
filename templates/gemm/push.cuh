#pragma once

#include "gemm/job.cuh"

namespace jitccl::gemm {

/// The epilogue of a sum of few rows. Each tile goes through the peers' mailboxes as it is
/// finished, with no barrier after it, and the same block of each peer has the same tile.
///
/// If it `Gathers`, every rank gets and adds all products. Otherwise rank r gets those of shard r.
template <class Job, bool Gathers>
class Push {
 public:
  static constexpr bool kCommunicates = true;

  JITCCL_DEVICE explicit Push(Job& job) : job_(job), args_(job.args) {}

  JITCCL_DEVICE void before(u32 /*shard*/) const {}
  JITCCL_DEVICE void deliver(const Tile& tile, SharedAddress staged) const {
    Box mailbox(job_.team, args_.inboxes);
    send(mailbox, tile, staged);
    add(mailbox, tile, staged);
  }
  /// The team does that.
  JITCCL_DEVICE void poison(const Tile& /*tile*/) const {}
  JITCCL_DEVICE void end() const {}

 private:
  using Box = MailboxOf<typename Job::T, Job::kWorld>;

  JITCCL_DEVICE void send(Box& mailbox, const Tile& tile, SharedAddress staged) const {
    job_.template each_pack<2>(
        tile, [&](Spot at) { return load_shared(staged + at.staged); },
        [&](Spot at, Pack pack) {
          if constexpr (Gathers) {
            mailbox.send_to_peers(static_cast<u32>(at.index), pack);
          } else {
            u32 owner = 0;
#pragma unroll
            for (u32 rank = 1; rank < Job::kWorld; ++rank) {
              owner += at.row >= rank * args_.shard_rows ? 1 : 0;
            }
            if (owner == job_.rank()) return;
            mailbox.send(static_cast<int>(owner), static_cast<u32>(at.index - job_.start_of(owner)),
                         pack);
          }
        });
  }

  JITCCL_DEVICE void add(Box& mailbox, Tile tile, SharedAddress staged) const {
    const u32 shard = Gathers ? 0 : job_.rank();
    const u32 top = clipped(tile.row, tile.rows, shard * args_.shard_rows);
    if (!Gathers) tile.rows = clipped(tile.row, tile.rows, (shard + 1) * args_.shard_rows);
    // A pack has the same place in the mailbox as in the output.
    const auto row_of = [&](Spot at) { return static_cast<u32>(at.index - job_.start_of(shard)); };
    if (tile.rows > top + Job::kDown) {
      // A look that comes too early has to be repeated, one pack after the other.
      Tile first = tile;
      first.rows = top + Job::kDown;
      job_.template each_pack<1>(
          first, row_of, [&](Spot /*at*/, u32 row) { mailbox.await_peers(row); }, top);
    }
    job_.template each_pack<Job::template kBatch<Box::kPeers>>(
        tile, [&](Spot at) { return mailbox.look_at_peers(row_of(at)); },
        [&](Spot at, const Box::Seen& seen) {
          const auto all =
              mailbox.receive_from_peers(row_of(at), load_shared(staged + at.staged), seen);
          if (!job_.team.waiter().healthy()) return;
          store(args_.output + row_of(at), job_.finish(all, at, u64{row_of(at)} * kPackElements));
        },
        top);
  }

  Job& job_;
  const GemmArgs& args_;
};

}  // namespace jitccl::gemm
