#pragma once

#include "gemm/epilogues.cuh"
#include "gemm/prologues.cuh"
#include "gemm/push.cuh"

namespace jitccl::gemm {

/// What a main loop is given to do.
template <class Job, class Prologue, class Epilogue>
class Work {
 public:
  JITCCL_DEVICE explicit Work(Job& job) : job_(job), prologue_(job), epilogue_(job) {}

  [[nodiscard]] JITCCL_DEVICE u32 tiles() const { return job_.order.count(); }
  [[nodiscard]] JITCCL_DEVICE Tile tile(u32 step) const { return job_.order.at(step); }

  /// For the threads that load a tile's input. It is there once all `loaders` have returned.
  JITCCL_DEVICE Source source(const Tile& tile, u32 loaders) {
    return prologue_.source(tile, loaders);
  }

  /// For the epilogue warps. `product(strip)` returns once the strip is in shared memory at
  /// `staged`, rounded and in swizzled rows; `done()` says that this thread has finished with it.
  template <class Product, class Done>
  JITCCL_DEVICE void serve(SharedAddress staged, Product product, Done done) {
    if constexpr (Prologue::kCommunicates || Epilogue::kCommunicates) {
      // It compares the calls. Peers may also still be reading their inboxes or their outputs.
      job_.team.barrier(Phase::entry, Ordering::relaxed, typename Job::EpilogueWarps{});
    }
#pragma unroll 1
    for (u32 step = 0;; ++step) {
      const Tile now = tile_or_none(step);
      prologue_.before(now.shard, tile_or_none(step + 1).shard);
      epilogue_.before(now.shard);
      if (step == tiles()) break;
      job_.each_strip(now, [&](const Tile& strip) {
        product(strip);
        const Timed timed(job_.args.team,
                          Epilogue::kCommunicates ? Activity::move : Activity::compute);
        job_.team.waiter().healthy() ? epilogue_.deliver(strip, staged) : epilogue_.poison(strip);
        done();
      });
    }
    epilogue_.end();
  }

 private:
  [[nodiscard]] JITCCL_DEVICE Tile tile_or_none(u32 step) const {
    return step < tiles() ? tile(step) : Tile{kNoShard, 0, 0, 0, 0, 0};
  }

  Job& job_;
  Prologue prologue_;
  Epilogue epilogue_;
};

/// A GEMM with communication. After a failure it still runs to its end, but delivers nothing.
template <class Loop, template <class> class Prologue, template <class> class Epilogue, int World,
          class UserEpilogue = NoUserEpilogue>
JITCCL_DEVICE void fused(const GemmArgs& args) {
  using Own = Job<Loop, Team<World>, World, UserEpilogue>;
  // The own shard comes first where it is all that the rank has, and last where peers add to it.
  constexpr bool kScatters = Epilogue<Own>::kCommunicates;
  const typename Own::Order order(args, (args.team.rank + (kScatters ? 1 : 0)) % World,
                                  kScatters && args.spreads);
  Loop::prepare(args, order);
  Team<World> team(args.team, args.poison);
  Own job(args, team, order);
  Work<Own, Prologue<Own>, Epilogue<Own>> work(job);
  Loop::run(args, work);
}

/// A GEMM of few rows whose products are summed; see Push.
template <class Loop, bool Gathers, int World, class UserEpilogue = NoUserEpilogue>
JITCCL_DEVICE void push(const GemmArgs& args) {
  using Own = Job<Loop, Team<World>, World, UserEpilogue, 1>;
  const typename Own::Order order(args, 0, false);
  Loop::prepare(args, order);
  Team<World> team(args.team, args.poison);
  Own job(args, team, order);
  Work<Own, Local<Own>, Push<Own, Gathers>> work(job);
  Loop::run(args, work);
}

template <class Loop, class UserEpilogue = NoUserEpilogue>
JITCCL_DEVICE void plain(const GemmArgs& args) {
  // It waits for no peer, but its input may come from a call that has failed.
  struct Alone {
    [[nodiscard]] JITCCL_DEVICE const Waiter& waiter() const { return own; }
    Waiter own;
  };
  using Own = Job<Loop, Alone, 1, UserEpilogue>;
  const typename Own::Order order(args, 0, false);
  Loop::prepare(args, order);
  await_previous_kernel();
  if (args.team.uses_pdl) admit_next_kernel();
  Alone alone{{args.team, 0}};
  const Timed timed(args.team, Activity::kernel);
  Own job(args, alone, order);
  Work<Own, Local<Own>, Store<Own>> work(job);
  Loop::run(args, work);
  count_ended_block(args.team);
}

}  // namespace jitccl::gemm
