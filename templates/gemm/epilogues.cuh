#pragma once

// An epilogue takes each tile from shared memory to where it belongs. The main loop's epilogue
// warps call `before` with a tile's shard and `deliver` for each of its strips, or `poison` after a
// failure; after the last, `before` with kNoShard, and `end`.

#include "gemm/job.cuh"

namespace jitccl::gemm {

template <class Job>
JITCCL_DEVICE void finish_to(const Job& job, const Tile& tile, SharedAddress staged, Pack* shard) {
  job.template each_pack<Job::template kBatch<0>>(
      tile, [&](Spot at) { return Packs<1>{{load_shared(staged + at.staged)}}; },
      [&](Spot at, const Packs<1>& product) {
        store(shard + at.index, job.finish(product, at, job.start_of(tile.shard) + at.index));
      });
}

template <class Job>
class Store {
 public:
  static constexpr bool kCommunicates = false;

  JITCCL_DEVICE explicit Store(Job& job) : job_(job) {}

  JITCCL_DEVICE void before(u32 /*shard*/) const {}
  JITCCL_DEVICE void deliver(const Tile& tile, SharedAddress staged) const {
    finish_to(job_, tile, staged, job_.args.output + job_.start_of(tile.shard));
  }
  JITCCL_DEVICE void poison(const Tile& tile) const {
    Pack* const shard = job_.args.output + job_.start_of(tile.shard);
    job_.template each_pack<1>(
        tile, [](Spot /*at*/) { return ~0U; },
        [&](Spot at, u32 nans) { store(shard + at.index, Pack{{nans, nans, nans, nans}}); });
  }
  JITCCL_DEVICE void end() const {}

 private:
  Job& job_;
};

/// What the other epilogues share: rank r owns shard r. A block comes to its own rank's tiles last.
/// By then it has sent all others, and the same block of each peer has sent these.
template <class Job>
class Scatter {
 public:
  static constexpr bool kCommunicates = true;

  JITCCL_DEVICE explicit Scatter(Job& job) : job_(job) {}

  JITCCL_DEVICE void before(u32 shard) {
    if (has_passed_barrier_ || (shard != job_.rank() && shard != kNoShard)) return;
    job_.team.barrier(Phase::exit, Ordering::release, typename Job::EpilogueWarps{});
    has_passed_barrier_ = true;
  }
  /// The team does that, since peers write to the output too.
  JITCCL_DEVICE void poison(const Tile& /*tile*/) const {}
  JITCCL_DEVICE void end() const {}

 protected:
  static constexpr int kPeers = Job::kWorld - 1;

  /// Sends a peer's tile to its inbox. Of an own tile, calls `put(spot, result)` for each pack.
  template <class Put>
  JITCCL_DEVICE void reduce(const Tile& tile, SharedAddress staged, u64 first, Put put) const {
    Pack* const inbox = job_.args.inboxes.base[tile.shard];
    if (tile.shard != job_.rank()) {
      Pack* const to = inbox + job_.start_of(job_.rank() - (job_.rank() > tile.shard ? 1 : 0));
      job_.template each_pack<4>(
          tile, [&](Spot at) { return load_shared(staged + at.staged); },
          [&](Spot at, Pack pack) { store(to + at.index, pack); });
      return;
    }
    using Others = Packs<kPeers != 0 ? kPeers : 1>;
    job_.template each_pack<Job::template kBatch<kPeers>>(
        tile,
        [&](Spot at) {
          Others others = {};
#pragma unroll
          for (int k = 0; k < kPeers; ++k) {
            others.of[k] = load_once(inbox + job_.start_of(k) + at.index);
          }
          return others;
        },
        [&](Spot at, const Others& others) {
          const auto all = with_own<Job::kWorld>(others, load_shared(staged + at.staged),
                                                 static_cast<int>(job_.rank()));
          put(at, job_.finish(all, at, first + at.index));
        });
  }

  /// Copies a tile of one of the output's parts from the workspace, where a peer has put it.
  JITCCL_DEVICE void collect(const Tile& tile, u32 part) const {
    const Pack* const from = job_.args.staged_output + job_.start_of(part);
    Pack* const to = job_.args.output + job_.start_of(part);
    job_.template each_pack<8>(
        tile, [&](Spot at) { return load_once(from + at.index); },
        [&](Spot at, Pack pack) { store(to + at.index, pack); });
  }

  Job& job_;

 private:
  bool has_passed_barrier_ = false;
};

template <class Job>
class ReduceScatter : public Scatter<Job> {
 public:
  using Scatter<Job>::Scatter;

  JITCCL_DEVICE void deliver(const Tile& tile, SharedAddress staged) const {
    this->reduce(tile, staged, 0,
                 [&](Spot at, Pack result) { store(this->job_.args.output + at.index, result); });
  }
};

template <class Job>
class AllToAll : public Scatter<Job> {
 public:
  using Scatter<Job>::Scatter;

  JITCCL_DEVICE void deliver(const Tile& tile, SharedAddress staged) const {
    const Job& own = this->job_;
    finish_to(own, tile, staged, own.args.outputs.base[tile.shard] + own.start_of(own.rank()));
    if (tile.shard != own.rank() || own.args.staged_output == nullptr) return;
#pragma unroll 1
    for (u32 peer = 0; peer < Job::kWorld; ++peer) {
      if (peer != own.rank()) this->collect(tile, peer);
    }
  }
};

template <class Job>
class AllReduce : public Scatter<Job> {
 public:
  using Scatter<Job>::Scatter;

  JITCCL_DEVICE void deliver(const Tile& tile, SharedAddress staged) const {
    const Job& own = this->job_;
    const u64 first = own.start_of(own.rank());
    this->reduce(tile, staged, first, [&](Spot at, Pack result) {
#pragma unroll
      for (int rank = 0; rank < Job::kWorld; ++rank) {
        store(own.args.outputs.base[rank] + first + at.index, result);
      }
    });
  }

  JITCCL_DEVICE void end() const {
    const Job& own = this->job_;
    // Every owner's results must have landed.
    own.team.barrier(Phase::last, Ordering::release, typename Job::EpilogueWarps{});
#pragma unroll 1
    for (u32 step = 0; own.args.staged_output != nullptr && step < own.order.count(); ++step) {
      const Tile tile = own.order.at(step);
      if (tile.shard == own.rank()) continue;
      const Timed timed(own.args.team, Activity::move);
      own.each_strip(tile, [&](const Tile& strip) { this->collect(strip, tile.shard); });
    }
  }
};

}  // namespace jitccl::gemm
