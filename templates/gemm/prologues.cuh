#pragma once

// A prologue gives the main loop its input. The loop's epilogue warps call `before` with the shards
// of each tile and the next, and then with kNoShard. The threads that load the input call `source`.

#include "gemm/job.cuh"

namespace jitccl::gemm {

/// The rank has the whole input.
template <class Job>
class Local {
 public:
  static constexpr bool kCommunicates = false;

  JITCCL_DEVICE explicit Local(Job& job) : args_(job.args) {}

  JITCCL_DEVICE Source source(const Tile& tile, u32 /*loaders*/) const {
    return {args_.input, &args_.input_map, tile.shard * args_.shard_rows + tile.row};
  }
  JITCCL_DEVICE void before(u32 /*shard*/, u32 /*next*/) const {}

 private:
  const GemmArgs& args_;
};

/// The rank has one shard, and starts on that. It then needs those of the ranks after it, in turn:
/// the one at distance 1, at distance 2, and so on. The own shard goes to the ranks before it in
/// the same order, in as many slices as there are blocks. On a mesh there is only one such round,
/// in which each slice goes to all peers.
///
/// Blocks draw the slices to send from a counter. Another stream's kernel may keep some blocks from
/// starting until a peer has finished, so those that are resident must be able to send everything.
template <class Job>
class AllGather {
 public:
  static constexpr bool kCommunicates = true;

  JITCCL_DEVICE explicit AllGather(Job& job)
      : job_(job), args_(job.args), waiter_(job.team.waiter()), awaited_(job.rank()) {}

  JITCCL_DEVICE Source source(const Tile& tile, u32 loaders) {
    if (tile.shard == job_.rank()) return {args_.input, &args_.input_map, tile.row};
    if (tile.shard != awaited_) {
      awaited_ = tile.shard;
      const Timed timed(args_.team, Activity::wait, thread_index() % loaders == 0);
#pragma unroll 1
      for (u32 slice = thread_index() % loaders; slice < block_count(); slice += loaders) {
        await(tile.shard, slice);
      }
    }
    return {reinterpret_cast<const u8*>(inbox(job_.rank())), &args_.gathered_map,
            tile.shard * args_.shard_rows + tile.row};
  }

  /// No block waits for the shard at some distance before all slices that go as far have been
  /// drawn, and it has sent its own, so none waits in a circle. That means the next tile's
  /// distance, because a main loop may hold back part of a tile, and with it the epilogue warps,
  /// until the next has begun.
  JITCCL_DEVICE void before(u32 shard, u32 next) {
    send_up_to(distance_of(next));
    if (args_.gathered != nullptr) keep_below(distance_of(shard));
  }

 private:
  using EpilogueWarps = Job::EpilogueWarps;
  static constexpr u32 kWorld = Job::kWorld;
  static constexpr u32 kBatch = EpilogueWarps::kThreads < 256 ? 16 : 8;
  static constexpr u32 kStretch = kBatch * EpilogueWarps::kThreads;
  static constexpr u32 kNoTicket = ~0U;

  [[nodiscard]] JITCCL_DEVICE u32 distance_of(u32 shard) const {
    return shard == kNoShard ? kWorld : (shard + kWorld - job_.rank()) % kWorld;
  }
  [[nodiscard]] JITCCL_DEVICE u32 rounds() const {
    return args_.spreads && kWorld > 1 ? 1 : kWorld - 1;
  }
  [[nodiscard]] JITCCL_DEVICE u32 peer_in(u32 round) const {
    return (job_.rank() + kWorld - 1 - round) % kWorld;
  }
  [[nodiscard]] JITCCL_DEVICE u32 row_packs() const {
    return args_.k * Job::kInputBytes / kPackBytes;
  }
  [[nodiscard]] JITCCL_DEVICE u32 shard_packs() const { return args_.shard_rows * row_packs(); }
  [[nodiscard]] JITCCL_DEVICE u32 stretches() const {
    return ceil_div(shard_packs(), block_count() * kStretch);
  }
  [[nodiscard]] JITCCL_DEVICE const Pack* own_shard() const {
    return reinterpret_cast<const Pack*>(args_.input);
  }
  [[nodiscard]] JITCCL_DEVICE Pack* inbox(u32 rank) const { return args_.inboxes.base[rank]; }
  [[nodiscard]] JITCCL_DEVICE u64* arrival(u32 receiver, u32 sender, u32 slice) const {
    return reinterpret_cast<u64*>(args_.arrivals.base[receiver]) +
           (sender * args_.team.max_blocks + slice);
  }

  JITCCL_DEVICE void await(u32 sender, u32 slice) {
    waiter_.wait(Timeout::later, static_cast<int>(sender), [&] {
      return load_acquire(arrival(job_.rank(), sender, slice)) == job_.team.serial();
    });
  }

  /// Beyond what it must, it sends at twice the pace that the peers need. A whole slice at a time
  /// would hold up the tiles, and blocks that fall out of step no longer share their loads in the
  /// cache.
  JITCCL_DEVICE void send_up_to(u32 distance) {
    const u32 quota = ceil_div(2 * kWorld * stretches(), job_.order.count() + 1);
    if (ticket_ == kNoTicket) next_slice();
#pragma unroll 1
    for (u32 done = 0;; ++done) {
      const u32 sent = ticket_ / block_count();
      if (sent >= rounds() || (sent >= distance && done >= quota)) return;
      const Timed timed(args_.team, Activity::move);
      const u32 slice = ticket_ - sent * block_count();
      send(sent, slice);
      if (++stretch_ < stretches()) continue;
      if (next_slice() && thread_index() == 0) {
        fence_release();
#pragma unroll 1
        for (u32 round = sent; round < sent + kWorld - rounds(); ++round) {
          store_relaxed(arrival(peer_in(round), job_.rank(), slice), job_.team.serial());
        }
      }
    }
  }

  /// Sends the slice's next stretch.
  JITCCL_DEVICE void send(u32 round, u32 slice) const {
    const u32 own = job_.rank() * shard_packs();
    if (!args_.spreads) {
      Pack* const to = inbox(peer_in(round)) + own;
      copy(own_shard(), job_.rank(), slice, stretch_,
           [&](u32 at, Pack pack) { store(to + at, pack); });
      return;
    }
    copy(own_shard(), job_.rank(), slice, stretch_, [&](u32 at, Pack pack) {
#pragma unroll 1
      for (u32 k = 0; k + 1 < kWorld; ++k) store(inbox(peer_in(k)) + own + at, pack);
    });
  }

  /// Draws a ticket, behind a barrier of the epilogue warps. Returns whether all have stored their
  /// part of the slice before, so that one thread can speak for them.
  JITCCL_DEVICE bool next_slice() {
    // A rank sends nothing to itself, so that stamp is free to pass the ticket on. Its halves take
    // turns, as a slow thread may have yet to read the ticket before.
    u32* const passed =
        reinterpret_cast<u32*>(arrival(job_.rank(), job_.rank(), block_index())) + ++draws_ % 2;
    if (thread_index() == 0) {
      u64* const counter = &job_.team.signals().tickets;
      const auto ticket = static_cast<u32>(local_fetch_add(counter, 1));
      // Each block ends by drawing one that is beyond the slices, so this was the last.
      if (ticket + 1 == (rounds() + 1) * block_count()) store_relaxed(counter, 0);
      store(passed, ticket);
    }
    const bool is_stored = job_.team.vote(EpilogueWarps{});
    // After a failure the counter may hold anything, and nothing more is sent.
    ticket_ = is_stored ? load(passed) : kWorld * block_count();
    stretch_ = 0;
    return is_stored;
  }

  /// Copies shards to the caller's buffer, unless that is where they are.
  JITCCL_DEVICE void keep_below(u32 distance) {
#pragma unroll 1
    for (; kept_ < distance; ++kept_) {
      const u32 shard = (job_.rank() + kept_) % kWorld;
      const Pack* const from =
          kept_ == 0 ? own_shard() : inbox(job_.rank()) + shard * shard_packs();
      Pack* const to = args_.gathered + shard * shard_packs();
      if (to == from) continue;
      const Timed timed(args_.team, Activity::move);
      if (kept_ != 0) await(shard, block_index());
#pragma unroll 1
      for (u32 stretch = 0; stretch < stretches(); ++stretch) {
        copy(from, shard, block_index(), stretch, [&](u32 at, Pack pack) { store(to + at, pack); });
      }
    }
  }

  /// Slices take turns at the stretches of a shard. This calls `put(index, pack)` for one of them.
  template <class Put>
  JITCCL_DEVICE void copy(const Pack* from, u32 shard, u32 slice, u32 stretch, Put put) const {
    // The stretches must be the same on all ranks, whichever compiler each of them has.
    constexpr u32 kAtOnce = kBatch < EpilogueWarps::kMostLoads ? kBatch : EpilogueWarps::kMostLoads;
    const u32 first = (stretch * block_count() + slice) * kStretch + thread_index();
    const u32 packs_of_shard = rows_of_shard(args_, shard) * row_packs();
#pragma unroll 1
    for (u32 done = 0; done < kBatch; done += kAtOnce) {
      const u32 at = first + done * EpilogueWarps::kThreads;
      const u32 rest = waiter_.healthy() && at < packs_of_shard ? packs_of_shard - at : 0;
      Pack packs[kAtOnce] = {};
#pragma unroll
      for (u32 k = 0; k < kAtOnce; ++k) {
        if (k * EpilogueWarps::kThreads < rest)
          packs[k] = load(from + at + k * EpilogueWarps::kThreads);
      }
#pragma unroll
      for (u32 k = 0; k < kAtOnce; ++k) {
        if (k * EpilogueWarps::kThreads < rest) put(at + k * EpilogueWarps::kThreads, packs[k]);
      }
    }
  }

  Job& job_;
  const GemmArgs& args_;
  Waiter& waiter_;
  u32 awaited_;
  u32 ticket_ = kNoTicket;  ///< Counts the slices for the first peer, then for the second...
  u32 stretch_ = 0;         ///< How many of the slice's stretches have been sent.
  u32 draws_ = 0;
  u32 kept_ = 0;
};

}  // namespace jitccl::gemm
