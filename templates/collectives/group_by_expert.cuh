#pragma once

#include "collectives/token_routes.cuh"

namespace jitccl {

/// Returns true in the one block that calls it last, which then sees what all have stored.
template <int World>
JITCCL_DEVICE bool is_last_to_arrive(Team<World>& team) {
  if (!team.vote()) return false;
  if (team.blocks() == 1) return true;
  bool is_last = true;
  if (thread_index() == 0) {
    local_fence();
    is_last = local_fetch_add(&team.signals().tickets, 1) + 1 == team.blocks();
    if (is_last) {
      store_relaxed(&team.signals().tickets, 0);
      local_fence();
    }
  }
  return block_all(is_last);
}

/// The packs of ids that a thread loads before it looks at the first.
inline constexpr u32 kIdPacksInFlight = 4;

/// Calls `use(entry, expert)` in order for those of some ids that are among `experts`. The number
/// `expert` counts from the first of those.
template <class Use>
JITCCL_DEVICE void each_id(SpanOf<int> ids, Stretch entries, Stretch experts, Use use) {
  each_entry<kIdPacksInFlight>(ids, entries, [&](u32 k, u32 id) {
    if (id - experts.first < experts.count) use(entries.first + k, id - experts.first);
  });
}

/// One block gives each received id its row, by a stable counting sort. So the rows are in the
/// order of expert, source rank and token, in every run.
template <int World>
JITCCL_DEVICE void group_by_expert(Team<World>& team, const DispatchArgs& args) {
  constexpr u32 kCounters = 6 * kMaxLocalExperts;
  JITCCL_SHARED u32 counters[kCounters];  // For each sorting thread, one for each expert.
  JITCCL_SHARED u32 sizes[kMaxLocalExperts];
  JITCCL_SHARED u32 starts[kMaxLocalExperts];

  const Stretch own_experts = experts_of(args, team.rank());
  const u32 experts = own_experts.count;
  if (experts == 0) return;
  const u32 entries = World * args.capacity * args.top_k;
  const SpanOf<int> ids(args.received_ids, entries * sizeof(int));
  // Each sorter has a stretch of the ids. More of them would only lengthen the scan below.
  u32 sorters = ids.packs() / kIdPacksInFlight + 1;
  if (sorters > thread_count()) sorters = thread_count();
  if (sorters > kCounters / experts) sorters = kCounters / experts;
  const u32 sorter_or_none = thread_index() < sorters ? thread_index() : sorters;
  const Stretch own =
      Stretch::of(entries, ceil_div(ids.packs(), sorters) * kEntriesInPack, sorter_or_none);
  const u32 own_counters = thread_index() * experts;

#pragma unroll 1
  for (u32 i = thread_index(); i < sorters * experts; i += thread_count()) counters[i] = 0;
  block_sync();
  each_id(ids, own, own_experts,
          [&](u32 /*entry*/, u32 expert) { ++counters[own_counters + expert]; });
  block_sync();
#pragma unroll 1
  for (u32 expert = thread_index(); expert < experts; expert += thread_count()) {
    u32 total = 0;
    for (u32 sorter = 0; sorter < sorters; ++sorter) {
      u32& counter = counters[sorter * experts + expert];
      total += counter;
      counter = total - counter;
    }
    store(args.expert_counts + expert, static_cast<int>(total));
    sizes[expert] = ceil_div(total, args.alignment) * args.alignment;
  }
  block_sync();
#pragma unroll 1
  for (u32 expert = thread_index(); expert < experts; expert += thread_count()) {
    u32 start = 0;
#pragma unroll 8
    for (u32 before = 0; before < expert; ++before) start += sizes[before];
    starts[expert] = start;
    if (start + sizes[expert] > args.grouped_rows) {
      team.waiter().fail(Failure::expert_row, team.rank());
    }
  }
  if (!team.vote()) return;
  each_id(ids, own, own_experts, [&](u32 entry, u32 expert) {
    store(args.rows + entry, static_cast<int>(starts[expert] + counters[own_counters + expert]++));
  });
}

/// A dispatch's last step, once the block has written its part of the received ids.
template <int World>
JITCCL_DEVICE void group_if_asked(Team<World>& team, const DispatchArgs& args) {
  if (args.sends_routing && args.rows != nullptr && is_last_to_arrive(team)) {
    group_by_expert(team, args);
  }
}

}  // namespace jitccl
