#pragma once

// A prologue gives the main loop its input. The loop's crew calls `before` with the shards of each
// tile and the next, and then with kNoShard. The threads that load the input call `source`.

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
/// the one at distance 1, at distance 2, and so on. Each block sends its slice of the own shard to
/// the ranks before it, in the same order.
template <class Job>
class AllGather {
 public:
  static constexpr bool kCommunicates = true;

  JITCCL_DEVICE explicit AllGather(Job& job)
      : job_(job), args_(job.args), watch_(job.team.watch()), awaited_(job.rank()) {}

  JITCCL_DEVICE Source source(const Tile& tile, u32 loaders) {
    if (tile.shard == job_.rank()) return {args_.input, &args_.input_map, tile.row};
    if (tile.shard != awaited_) {
      awaited_ = tile.shard;
      const Timed timed(args_.team, Activity::wait, thread_index() % loaders == 0);
#pragma unroll 1
      for (u32 block = thread_index() % loaders; block < block_count(); block += loaders) {
        await(tile.shard, block);
      }
    }
    return {reinterpret_cast<const u8*>(inbox(job_.rank())), &args_.gathered_map,
            tile.shard * args_.shard_rows + tile.row};
  }

  /// No block waits for the shard at some distance before it has sent its own that far, so none
  /// waits in a circle. That means the next tile's distance, because a main loop may hold back part
  /// of a tile, and with it the crew, until the next has begun.
  JITCCL_DEVICE void before(u32 shard, u32 next) {
    send_up_to(distance_of(next));
    if (args_.gathered != nullptr) keep_below(distance_of(shard));
  }

 private:
  using Crew = Job::Crew;
  static constexpr u32 kWorld = Job::kWorld;
  static constexpr u32 kBatch = Crew::kThreads < 256 ? 16 : 8;
  static constexpr u32 kStretch = kBatch * Crew::kThreads;

  [[nodiscard]] JITCCL_DEVICE u32 distance_of(u32 shard) const {
    return shard == kNoShard ? kWorld : (shard + kWorld - job_.rank()) % kWorld;
  }
  [[nodiscard]] JITCCL_DEVICE u32 shard_packs() const {
    return args_.shard_rows * (args_.k * Job::kInputBytes / kPackBytes);
  }
  [[nodiscard]] JITCCL_DEVICE u32 stretches() const {
    return ceil_div(shard_packs(), block_count() * kStretch);
  }
  [[nodiscard]] JITCCL_DEVICE const Pack* own_shard() const {
    return reinterpret_cast<const Pack*>(args_.input);
  }
  [[nodiscard]] JITCCL_DEVICE Pack* inbox(u32 rank) const { return args_.inboxes.base[rank]; }
  [[nodiscard]] JITCCL_DEVICE u64* arrival(u32 receiver, u32 sender, u32 block) const {
    return reinterpret_cast<u64*>(args_.arrivals.base[receiver]) +
           (sender * args_.team.max_blocks + block);
  }

  JITCCL_DEVICE void await(u32 sender, u32 block) {
    watch_.wait(Patience::later, static_cast<int>(sender), [&] {
      return load_acquire(arrival(job_.rank(), sender, block)) == job_.team.serial();
    });
  }

  /// Beyond what it must, it sends at twice the pace that the peers need. A whole slice at a time
  /// would hold up the tiles, and blocks that fall out of step no longer share their loads in the
  /// cache.
  JITCCL_DEVICE void send_up_to(u32 distance) {
    const u32 quota = ceil_div(2 * kWorld * stretches(), job_.order.count() + 1);
#pragma unroll 1
    for (u32 done = 0; sent_ + 1 < kWorld && (sent_ < distance || done < quota); ++done) {
      const Timed timed(args_.team, Activity::move);
      const u32 peer = (job_.rank() + kWorld - 1 - sent_) % kWorld;
      copy(inbox(peer) + job_.rank() * shard_packs(), own_shard(), stretch_);
      if (++stretch_ < stretches()) continue;
      stretch_ = 0;
      ++sent_;
      // One thread speaks for the crew, so all must have stored.
      if (job_.team.agree(Crew{}) && thread_index() == 0) {
        fence_release();
        store_relaxed(arrival(peer, job_.rank(), block_index()), job_.team.serial());
      }
    }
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
      for (u32 stretch = 0; stretch < stretches(); ++stretch) copy(to, from, stretch);
    }
  }

  /// Blocks take turns at stretches of a shard. This copies one of this block's.
  JITCCL_DEVICE void copy(Pack* to, const Pack* from, u32 stretch) const {
    const u32 at = (stretch * block_count() + block_index()) * kStretch + thread_index();
    const u32 rest = watch_.healthy() && at < shard_packs() ? shard_packs() - at : 0;
    Pack packs[kBatch] = {};
#pragma unroll
    for (u32 k = 0; k < kBatch; ++k) {
      if (k * Crew::kThreads < rest) packs[k] = load(from + at + k * Crew::kThreads);
    }
#pragma unroll
    for (u32 k = 0; k < kBatch; ++k) {
      if (k * Crew::kThreads < rest) store(to + at + k * Crew::kThreads, packs[k]);
    }
  }

  Job& job_;
  const GemmArgs& args_;
  Watch& watch_;
  u32 awaited_;
  u32 sent_ = 0;  ///< Whole slices, and then stretches of the next.
  u32 stretch_ = 0;
  u32 kept_ = 0;
};

}  // namespace jitccl::gemm
