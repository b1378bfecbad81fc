#pragma once

// An epilogue takes each tile from shared memory to where it belongs. The main loop's epilogue
// warps call `before` with a tile's shard and `deliver` for each of its strips, or `poison` after a
// failure; after the last, `before` with kNoShard, and `end`.

#include "gemm/job.cuh"

namespace jitccl::gemm {

template <bool Whole = true, class Job>
JITCCL_DEVICE void finish_to(const Job& job, const Tile& tile, SharedAddress staged, Pack* matrix,
                             u64 first_element = 0) {
  job.template each_pack<(Whole ? Job::template kBatch<0> : 1)>(
      tile, [&](Spot at) { return Packs<1>{{load_shared(staged + at.staged)}}; },
      [&](Spot at, const Packs<1>& product) {
        Run<Whole>(matrix, first_element + at.element, at.count)
            .put(job.template finish<Whole>(product, at,
                                            job.first_element_of(tile.shard) + at.element));
      });
}

template <class Job>
class Store {
 public:
  static constexpr bool kCommunicates = false;

  JITCCL_DEVICE explicit Store(Job& job) : job_(job) {}

  JITCCL_DEVICE void before(u32 /*shard*/) const {}
  JITCCL_DEVICE void deliver(const Tile& tile, SharedAddress staged) const {
    job_.args.n % kPackElements == 0 ? write<true>(tile, staged) : write<false>(tile, staged);
  }
  JITCCL_DEVICE void poison(const Tile& tile) const {
    job_.template each_pack<1>(
        tile, [](Spot /*at*/) { return ~0U; },
        [&](Spot at, u32 nans) { place<false>(tile, at).put({{nans, nans, nans, nans}}); });
  }
  JITCCL_DEVICE void end() const {}

 private:
  template <bool Whole>
  [[nodiscard]] JITCCL_DEVICE Run<Whole> place(const Tile& tile, Spot at) const {
    return {job_.args.output, job_.first_element_of(tile.shard) + at.element, at.count};
  }

  /// The gate of a gated product waits in the output, where the same thread finds it again.
  template <bool Whole>
  JITCCL_DEVICE void write(const Tile& tile, SharedAddress staged) const {
    if (tile.weight_column == tile.column) {
      finish_to<Whole>(job_, tile, staged, job_.args.output, job_.first_element_of(tile.shard));
      return;
    }
    using Values = Elements<typename Job::T>;
    job_.template each_pack<(Whole ? 2 : 1)>(
        tile, [&](Spot at) { return place<Whole>(tile, at).get(); },
        [&](Spot at, Pack gate) {
          Values values = Values::of(
              job_.template biased<Whole>(Packs<1>{{load_shared(staged + at.staged)}}, at)
                  .rounded());
#pragma unroll
          for (u32 k = 0; k < kPackElements; ++k) values.at[k] *= Values::of(gate).at[k];
          place<Whole>(tile, at).put(values.rounded());
        });
  }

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
          put(at, job_.finish(all, at, first * kPackElements + at.element));
        });
  }

  /// Copies a tile of one of the output's parts from the workspace, where a peer has put it.
  JITCCL_DEVICE void collect(const Tile& tile, u32 part, u32 part_rows) const {
    const Pack* const from = job_.args.staged_output + job_.start_of(part);
    Pack* const to = job_.args.output + job_.packs_in(part * part_rows);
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
    // Only the output itself has parts as short as the rank's shard.
    const bool is_own = tile.shard == own.rank();
    const u32 part_rows = is_own ? rows_of_shard(own.args, own.rank()) : own.args.shard_rows;
    finish_to(own, tile, staged,
              own.args.outputs.base[tile.shard] + own.packs_in(own.rank() * part_rows));
    if (!is_own || own.args.staged_output == nullptr) return;
#pragma unroll 1
    for (u32 peer = 0; peer < Job::kWorld; ++peer) {
      if (peer != own.rank()) this->collect(tile, peer, part_rows);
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
      own.each_strip(
          tile, [&](const Tile& strip) { this->collect(strip, tile.shard, own.args.shard_rows); });
    }
  }
};

}  // namespace jitccl::gemm
