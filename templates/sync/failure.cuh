#pragma once

// What a thread does at its end, if it knows of a failure.

#include "sync/waiter.cuh"

namespace jitccl {

/// Tells the host of the failure, and the peers unless they see it for themselves.
JITCCL_COLD void report_failure(const TeamArgs& args) {
  const u64 word = load_relaxed(&args.home->failure);
  store_relaxed(&args.host->failure, word);
  const auto failure = bit_cast<Failure>(word);
  if (failure.kind == Failure::mismatch || failure.reporter != args.members[args.rank]) return;
#pragma unroll 1
  for (const u64& address : args.host->failure_words) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): relaxed loads are of words.
    auto* const theirs = reinterpret_cast<u64*>(load_relaxed(&address));
    if (theirs != nullptr) store_relaxed(theirs, word);
  }
}

/// A thread that has yet to hear of the failure may still store a result, and in a low-latency
/// kernel a wrong one. It needs microseconds to finish or to find out, and this gives it a whole
/// period. Counting the threads out instead would cost every healthy call an atomic and a fence.
JITCCL_DEVICE void let_other_threads_end(const TeamArgs& args) {
#pragma unroll 1
  for (int edges = 0; edges < 2; ++edges) {
    const u32 period = current_period(args);
#pragma unroll 1
    while (current_period(args) == period) pause();
  }
  store_relaxed(&args.home->failure_is_old, 1);
}

/// The outputs of a call.
struct Outputs {
  template <u32 Count>
  JITCCL_DEVICE Outputs(const Poison (&all)[Count])  // NOLINT(google-explicit-constructor)
      : Outputs(all, Count) {}
  JITCCL_DEVICE Outputs(const Poison* from, u32 size) : first(from), count(size) {}

  const Poison* first;
  u32 count;
};

inline constexpr u32 kPoisonStretch = 512;

/// An output has at most this many stretches, since they are aligned to whole packs.
JITCCL_DEVICE u64 stretches_of(const Poison& output) { return output.bytes / kPoisonStretch + 2; }

JITCCL_DEVICE void poison_stretch(const Poison& output, u64 stretch) {
  const u32 word = output.value * 0x01010101U;
  u8* const begin = static_cast<u8*>(output.data);
  u8* const end = begin + output.bytes;
  u8* const first = begin - reinterpret_cast<u64>(begin) % kPackBytes + stretch * kPoisonStretch;
#pragma unroll 1
  for (u8* pack = first; pack < end && pack < first + kPoisonStretch; pack += kPackBytes) {
    if (pack >= begin && pack + kPackBytes <= end) {
      store(reinterpret_cast<Pack*>(pack), Pack{{word, word, word, word}});
      continue;
    }
#pragma unroll 1
    for (u8* at = pack < begin ? begin : pack; at < end && at < pack + kPackBytes; ++at) {
      store(at, output.value);
    }
  }
}

/// Any threads of a kernel may call it, from one to all, and they share the work out by tickets.
/// The counter is never reset: each thread goes on until a whole round of tickets has been drawn
/// since its first. A vote on who knows of the failure would cost every healthy call a barrier.
JITCCL_COLD void report_and_poison(const TeamArgs& args, Outputs outputs) {
  if (load_relaxed(&args.home->failure_is_old) == 0) {
    report_failure(args);
    let_other_threads_end(args);
  }
  local_fence();  // What this thread has stored must not land on top of the poison.
  u64 round = 1;  // A power of two, which spares a division.
#pragma unroll 1
  for (u32 k = 0; k < outputs.count; ++k) {
#pragma unroll 1
    while (round < stretches_of(outputs.first[k])) round *= 2;
  }
  u64* const counter = &args.signals[args.rank]->poison_tickets;
  const u64 first = local_fetch_add(counter, 1);
#pragma unroll 1
  for (u64 ticket = first;; ticket = local_fetch_add(counter, 1)) {
    // Even a ticket beyond this thread's round is served, since it may lie within a later thread's.
#pragma unroll 1
    for (u32 k = 0; k < outputs.count; ++k) poison_stretch(outputs.first[k], ticket & (round - 1));
    if (ticket - first + 1 >= round) return;
  }
}

}  // namespace jitccl
