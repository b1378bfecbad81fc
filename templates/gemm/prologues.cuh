#pragma once

// A prologue gives the main loop its input. The loop's crew calls `before` ahead of each tile, and
// `end` after the last. The threads that load the input call `source`.

#include "gemm/job.cuh"

namespace jitccl::gemm {

/// The rank has the whole input.
template <class Job>
class Local {
 public:
  static constexpr bool kCommunicates = false;

  JITCCL_DEVICE explicit Local(Job& job) : args_(job.args) {}

  template <class Loaders>
  JITCCL_DEVICE Source source(const Tile& tile, Loaders /*loaders*/) const {
    return {args_.input, &args_.input_map, tile.shard * args_.shard_rows + tile.row};
  }
  JITCCL_DEVICE void before(const Tile& /*tile*/) const {}
  JITCCL_DEVICE void end() const {}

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

  template <class Loaders>
  JITCCL_DEVICE Source source(const Tile& tile, Loaders loaders) {
    if (tile.shard == job_.rank()) return {args_.input, &args_.input_map, tile.row};
    if (tile.shard != awaited_) {
      awaited_ = tile.shard;
#pragma unroll 1
      for (u32 block = thread_index() % Loaders::kThreads; block < block_count();
           block += Loaders::kThreads) {
        await(tile.shard, block);
      }
      job_.team.agree(loaders);
    }
    return {reinterpret_cast<const u8*>(inbox(job_.rank())), &args_.gathered_map,
            tile.shard * args_.shard_rows + tile.row};
  }

  /// No block waits for the shard at some distance before it has sent its own that far, so none
  /// waits in a circle. Sending one more for each tile spreads the work.
  JITCCL_DEVICE void before(const Tile& tile) {
    const u32 distance = (tile.shard + kWorld - job_.rank()) % kWorld;
    advance(distance > sent_ ? distance + 1 : sent_ + 1, distance);
  }
  JITCCL_DEVICE void end() { advance(kWorld, kWorld); }

 private:
  using Crew = Job::Crew;
  static constexpr u32 kWorld = Job::kWorld;

  [[nodiscard]] JITCCL_DEVICE u64 shard_packs() const {
    return u64{args_.shard_rows} * (args_.k * Job::kInputBytes / kPackBytes);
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

  /// Sends as far as one distance, and keeps the shards below another for the caller.
  JITCCL_DEVICE void advance(u32 send_up_to, u32 keep_below) {
    const auto* const input = reinterpret_cast<const Pack*>(args_.input);
#pragma unroll 1
    while (sent_ < send_up_to && sent_ + 1 < kWorld) {
      const u32 peer = (job_.rank() + kWorld - ++sent_) % kWorld;
      copy_slice(inbox(peer) + job_.rank() * shard_packs(), input);
      // One thread speaks for the crew, so all must have stored.
      if (job_.team.agree(Crew{}) && thread_index() == 0) {
        fence_release();
        store_relaxed(arrival(peer, job_.rank(), block_index()), job_.team.serial());
      }
    }
#pragma unroll 1
    for (; args_.gathered != nullptr && kept_ < keep_below; ++kept_) {
      const u32 shard = (job_.rank() + kept_) % kWorld;
      const Pack* const from = kept_ == 0 ? input : inbox(job_.rank()) + shard * shard_packs();
      Pack* const to = args_.gathered + shard * shard_packs();
      if (to == from) continue;
      if (kept_ != 0) await(shard, block_index());
      copy_slice(to, from);
    }
  }

  JITCCL_DEVICE void copy_slice(Pack* to, const Pack* from) const {
    constexpr u32 kBatch = Crew::kThreads < 256 ? 16 : 8;
    constexpr u32 kStretch = kBatch * Crew::kThreads;
    if (!watch_.healthy()) return;
#pragma unroll 1
    for (u64 at = u64{block_index()} * kStretch + thread_index(); at < shard_packs();
         at += u64{block_count()} * kStretch) {
      const auto rest =
          static_cast<u32>(shard_packs() - at < kStretch ? shard_packs() - at : kStretch);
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
  }

  Job& job_;
  const GemmArgs& args_;
  Watch& watch_;
  u32 awaited_;
  u32 sent_ = 0;
  u32 kept_ = 0;
};

}  // namespace jitccl::gemm
