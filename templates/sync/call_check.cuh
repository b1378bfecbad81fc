#pragma once

// NCCL neither compares the ranks' calls nor says who is absent. So the ranks first trade marks
// through it, and this kernel of one thread runs before that and after the call.

#include "call_check_abi.cuh"
#include "sync/gate.cuh"

namespace jitccl {

JITCCL_DEVICE u64 failure_in_job(u32 kind, u32 culprit, u32 opponent = kNobody) {
  return u64{opponent} << 48 | u64{culprit} << 32 | 1U << 24 | kind;
}

JITCCL_DEVICE u64 failure_of_node(const CallCheckArgs& args) {
  return load_relaxed(&args.team.home->failure);
}

/// A node that has failed sends nothing of use, and says why instead.
JITCCL_DEVICE CallHeader own_header(const CallCheckArgs& args, u64 fingerprint) {
  const u64 word = failure_of_node(args);
  if (word == 0)
    return {fingerprint, failure_in_job(Failure::mismatch, args.names[args.team.rank])};
  const auto failure = bit_cast<Failure>(word);
  if (failure.is_of_job) return {CallHeader::kFailed, word};
  const u32 culprit = failure.culprit < args.node_size ? args.names[failure.culprit] : kNobody;
  return {CallHeader::kFailed, failure_in_job(failure.kind, culprit, args.names[failure.reporter])};
}

/// That of header `k`, where the receives count first.
JITCCL_DEVICE u64 fingerprint_of(const CallCheckArgs& args, const CallCheck& check, u32 k) {
  return check.own != kNobody ? check.fingerprint : args.messages.fingerprints[k];
}

JITCCL_DEVICE void begin_check(const CallCheckArgs& args, const CallCheck& check) {
  CallBoard& board = *args.board;
  // The host has yet to judge the call that is stuck.
  if (load_relaxed(&board.opened) != load_relaxed(&board.closed)) return;
#pragma unroll 1
  for (u32 k = 0; k < check.receives; ++k) {
    store_relaxed(&board.expected[k], fingerprint_of(args, check, k));
    store_relaxed(&board.received[k].fingerprint, k == check.own ? check.fingerprint : 0);
    if (check.own == kNobody) store_relaxed(&board.senders[k], args.messages.senders[k]);
  }
  // The host reads the first for this node's failure, even if nothing is sent.
#pragma unroll 1
  for (u32 k = 0; k == 0 || k < check.sends; ++k) {
    const u64 own = k < check.sends ? fingerprint_of(args, check, check.receives + k) : 0;
    const CallHeader header = own_header(args, own);
    store_relaxed(&board.sent[k].fingerprint, header.fingerprint);
    store_relaxed(&board.sent[k].failure, header.failure);
  }
  struct Words {
    u64 of[sizeof(CallCheck) / sizeof(u64)];
  };
  const auto words = bit_cast<Words>(check);
#pragma unroll
  for (u32 k = 0; k < sizeof(CallCheck) / sizeof(u64); ++k)
    store_relaxed(board.check + k, words.of[k]);
}

/// A failure stops the node's kernels, which would pass the network's garbage on.
JITCCL_DEVICE void end_check(const CallCheckArgs& args, const CallCheck& check) {
  store_relaxed(&args.team.home->contents, 0);
  CallBoard& board = *args.board;
  u64 failure = load_relaxed(&board.verdict);
  for (u32 k = 0; k < check.receives && failure == 0; ++k) {
    if (load_relaxed(&board.received[k].fingerprint) == fingerprint_of(args, check, k)) continue;
    failure = load_relaxed(&board.received[k].failure);
  }
  if (failure == 0 || failure_of_node(args) != 0) return;
#pragma unroll 1
  for (u32 peer = 0; peer < args.node_size; ++peer) {
    store_relaxed(&args.team.signals[peer]->failure, failure);
  }
}

}  // namespace jitccl

JITCCL_KERNEL(64, 1) jitccl_call_check(JITCCL_ARGS(jitccl::CallCheckArgs) args) {
  using jitccl::CallCheckArgs;
  jitccl::CallCheck check = args.check;
  check.fingerprint += jitccl::load_relaxed(&args.team.home->contents);
  args.step == CallCheckArgs::open ? jitccl::begin_check(args, check)
                                   : jitccl::end_check(args, check);
  // A peer may have found it, and no other kernel of this call need follow to tell the host.
  const jitccl::u64 failure = jitccl::failure_of_node(args);
  if (failure != 0) jitccl::store_relaxed(&args.team.host->failure, failure);
  jitccl::u64* const count =
      args.step == CallCheckArgs::open ? &args.board->opened : &args.board->closed;
  jitccl::store_relaxed(count, jitccl::load_relaxed(count) + 1);
}
