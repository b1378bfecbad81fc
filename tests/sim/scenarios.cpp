#include "tests/sim/scenarios.hpp"

#include <algorithm>

#include "tests/support/device_array.hpp"
#include "tests/support/relay.hpp"

namespace jitccl::test {
namespace {

using harness::Batch;
using harness::Buffers;
using harness::Call;
using harness::Rank;
using enum Algorithm;

constexpr std::size_t kUsualCount = 2016;

/// Until a call starts on its stream, the output is still the caller's.
void using_outputs_first(Rank& rank, Batch& batch, Stream /*side*/) {
  for (std::size_t call = 0; call < batch.size(); ++call) {
    rank.comm.barrier(rank.stream);  // Ranks leave it at different times.
    rank.engine.device->fill(batch.outputs(call)[0], 0, 64, rank.stream);
    batch.enqueue(call, rank.stream);
  }
}

/// Until a call starts on its stream, the input is not there. The output keeps it meanwhile.
void making_inputs_late(Rank& rank, Batch& batch, Stream /*side*/) {
  const std::size_t bytes = batch.work(0).outputs[0].bytes;
  for (std::size_t call = 0; call < batch.size(); ++call) {
    void* const input = batch.inputs(call)[0];
    rank.comm.copy(batch.outputs(call)[0], input, bytes, rank.stream);
    rank.engine.device->fill(input, 0, bytes / 4, rank.stream);
    rank.comm.barrier(rank.stream);  // Ranks leave it at different times.
    rank.comm.copy(input, batch.outputs(call)[0], bytes, rank.stream);
    batch.enqueue(call, rank.stream);
  }
}

/// Sends a buffer to the peers and back, with kernels that read it before they hear from any.
/// Unlike a kernel, a copy always sees the newest values. All-to-all is its own inverse.
void pass_around(Rank& rank, void* data, std::size_t bytes, void* spare, Stream stream) {
  rank.comm.all_to_all(data, spare, bytes, DType::u8, stream, {.algorithm = push});
  rank.engine.device->fill(data, 0, bytes / 4, stream);
  rank.comm.all_to_all(spare, data, bytes, DType::u8, stream, {.algorithm = push});
}

/// A kernel reads the output as soon as the call has ended.
void checking_at_once(Rank& rank, Batch& batch, Stream /*side*/) {
  const std::size_t bytes = batch.work(0).outputs[0].bytes;
  const Buffer spare = rank.comm.allocate(bytes);
  for (std::size_t call = 0; call < batch.size(); ++call) {
    batch.enqueue(call, rank.stream);
    pass_around(rank, batch.outputs(call)[0], bytes, spare.data(), rank.stream);
  }
  rank.comm.synchronize(rank.stream);
}

/// The kernel just before a call writes its input.
void feeding_at_once(Rank& rank, Batch& batch, Stream /*side*/) {
  for (std::size_t call = 0; call < batch.size(); ++call) {
    pass_around(rank, batch.inputs(call)[0], batch.work(call).inputs[0].bytes,
                batch.outputs(call)[0], rank.stream);
    batch.enqueue(call, rank.stream);
  }
}

/// With nothing between them, kernels may overlap.
void back_to_back(Rank& /*rank*/, Batch& batch, Stream /*side*/) { batch.enqueue(); }

void changing_streams(Rank& rank, Batch& batch, Stream side) {
  for (std::size_t call = 0; call < batch.size(); ++call) {
    batch.enqueue(call, (batch.size() - call) % 2 == 0 ? side : rank.stream);
  }
}

/// Puts a gate behind a kernel that it does not count. It takes three calls.
void gate_after_replay(Rank& rank, Batch& batch, Stream side) {
  batch.enqueue(0, side);
  rank.comm.synchronize(side);
  rank.queue->capture([&] { batch.enqueue(1, rank.stream); })();
  batch.enqueue(2, rank.stream);
}

/// A call reads what one on another stream wrote.
void feeding_across_streams(Rank& rank, Batch& batch, Stream side) {
  pass_around(rank, batch.inputs(0)[0], batch.work(0).inputs[0].bytes, batch.outputs(0)[0], side);
  batch.enqueue();
}

/// A user's kernel is no call of a batch, so this checks its own results.
void relaying(Rank& rank, Batch& /*batch*/, Stream /*side*/) {
  const Relay relay(rank);
  relay.enqueue({.threads = 64, .max_blocks = 2});
  if (std::ranges::min(rank.gather(static_cast<double>(relay.is_right()))) == 0) {
    throw Error(ErrorCode::mismatch, "the relay's results are wrong");
  }
}

/// A batch of sends and receives checks its own results too.
void sending_a_batch(Rank& rank, Batch& /*batch*/, Stream /*side*/) {
  static thread_local int round = 0;
  const std::size_t count = kUsualCount;
  const DeviceArray input(rank, std::vector(count, ++round));
  const DeviceArray output(rank, std::vector(count, 0));
  const int to = (rank.index() + 1) % rank.world();
  const int from = (rank.index() + rank.world() - 1) % rank.world();
  rank.comm.prepare(Op::send_recv, DType::i32);
  rank.comm.send_recv_batch(std::array{Send{input.data(), count, DType::i32, to}},
                            std::array{Receive{output.data(), count, DType::i32, from}},
                            rank.stream);
  if (std::ranges::min(rank.gather(static_cast<double>(output.read() == input.read()))) == 0) {
    throw Error(ErrorCode::mismatch, "the batch's results are wrong");
  }
}

std::vector<Call> thrice(Call call) {
  if (call.count == 0) call.count = kUsualCount;
  return {call, call, call};
}

/// Only its handshake keeps a rank from running through the empty call and into a bank in use.
std::vector<Call> around_an_empty_call(Call call) {
  std::vector<Call> calls(3, call);
  calls[0].count = 504;
  if (harness::takes_tokens(call.op)) calls[1].rows = 0;
  calls[2].count = kUsualCount;
  return calls;
}

/// A dispatch has two blocks, and enough ids for threads of two waves to sort them.
std::vector<Call> exchanges(Op op, Buffers buffers) {
  const bool is_dispatch = op == Op::moe_dispatch;
  const std::size_t tokens = is_dispatch ? 12 : 3;
  const Call call{.op = op,
                  .count = tokens * (is_dispatch ? 128 : 1024),
                  .algorithm = one_stage,
                  .buffers = buffers,
                  .rows = tokens,
                  .moe = {.top_k = is_dispatch ? 32 : 2, .is_grouped = is_dispatch}};
  return std::vector(is_dispatch ? 1 : 3, call);
}

/// Every token goes to every rank, so no slot keeps what was there before.
std::vector<Call> direct_dispatches() {
  return std::vector(3, Call{.op = Op::moe_dispatch,
                             .count = std::size_t{3} * 1024,
                             .algorithm = Algorithm::write,
                             .buffers = Buffers::registered,
                             .rows = 3,
                             .moe = {.top_k = 3, .experts = 3}});
}

std::vector<Call> with_and_without_bias() {
  std::vector<Call> calls = gemms(Op::gemm_all_reduce);
  calls[0].gemm.has_bias = true;
  return calls;
}

}  // namespace

std::vector<Call> gemms(Op op, Buffers buffers) {
  const bool is_plain = op == Op::gemm;
  const Call call{.op = op,
                  .algorithm = is_plain ? unfused : fused,
                  .buffers = buffers,
                  .gemm = {.shape = is_plain ? GemmShape{64, 512, 72} : GemmShape{12, 16, 8},
                           .keeps_input = true,
                           .tiling = {.m = 64, .n = is_plain ? 128 : 64, .stages = 3}}};
  return std::vector(is_plain ? 1 : 2, call);
}

void reusing_inputs(Rank& rank, Batch& batch, Stream /*side*/) {
  for (std::size_t call = 0; call < batch.size(); ++call) {
    batch.enqueue(call, rank.stream);
    batch.scribble(call, rank.stream);
  }
}

std::vector<Scenario> scenarios() {
  using enum Op;
  constexpr auto kRegistered = Buffers::registered;
  constexpr auto kWrite = Algorithm::write;
  return {
      {"collectives/all_reduce_one_stage.cuh",
       thrice({.algorithm = one_stage, .buffers = kRegistered}), making_inputs_late},
      {"collectives/all_reduce_one_stage.cuh",
       thrice({.algorithm = one_stage, .buffers = kRegistered})},
      {"collectives/all_reduce_push.cuh", around_an_empty_call({.algorithm = push})},
      {"collectives/all_reduce_push_two_stage.cuh",
       around_an_empty_call({.algorithm = push_two_stage})},
      {"collectives/all_reduce_read_push.cuh", thrice({.algorithm = read_push})},
      {"collectives/all_reduce_rmsnorm_one_stage.cuh",
       thrice(
           {.op = all_reduce_rmsnorm, .algorithm = one_stage, .buffers = kRegistered, .rows = 3})},
      {"collectives/all_reduce_rmsnorm_push.cuh",
       around_an_empty_call({.op = all_reduce_rmsnorm, .algorithm = push})},
      {.file = "collectives/all_reduce_rmsnorm_push.cuh",
       .calls = {{.op = all_reduce_rmsnorm, .count = kUsualCount, .algorithm = push},
                 {.op = all_reduce_rmsnorm,
                  .count = kUsualCount,
                  .algorithm = push,
                  .one_plus_weight = true}},
       .is_quarrel = true},
      {"collectives/all_reduce_rmsnorm_push_two_stage.cuh",
       around_an_empty_call({.op = all_reduce_rmsnorm, .algorithm = push_two_stage})},
      {"collectives/all_reduce_two_stage.cuh",
       thrice({.algorithm = two_stage, .buffers = kRegistered}), using_outputs_first},
      {"collectives/all_reduce_two_stage.cuh",
       thrice({.algorithm = two_stage, .buffers = kRegistered}), checking_at_once},
      {"collectives/barrier.cuh",
       {{.count = 500, .algorithm = push}, {.op = barrier}, {.count = 2000, .algorithm = push}}},
      {"collectives/block_norm.cuh",
       thrice({.op = all_reduce_rmsnorm, .algorithm = two_stage, .rows = 3})},
      {"collectives/broadcast_push.cuh", thrice({.op = broadcast, .algorithm = push})},
      {"collectives/broadcast_two_stage.cuh",
       thrice({.op = broadcast, .algorithm = two_stage, .buffers = Buffers::registered_output})},
      {"collectives/broadcast_two_stage.cuh",
       thrice({.op = broadcast, .algorithm = two_stage, .buffers = kRegistered}), checking_at_once},
      {"collectives/exchange_push.cuh",
       around_an_empty_call({.op = all_gather, .algorithm = push})},
      {"collectives/exchange_write.cuh",
       thrice({.op = all_gather, .algorithm = kWrite, .buffers = kRegistered}), checking_at_once},
      {"collectives/exchange_write.cuh",
       thrice({.op = all_gather, .algorithm = kWrite, .buffers = kRegistered}),
       using_outputs_first},
      {"collectives/group_by_expert.cuh", exchanges(moe_dispatch, Buffers::plain)},
      // A block must stop just before its ticket, which is rare, so there are many short calls.
      {"collectives/group_by_expert.cuh",
       std::vector(8, Call{.op = moe_dispatch,
                           .count = 2048,
                           .algorithm = one_stage,
                           .rows = 2,
                           .moe = {.top_k = 12, .experts = 3, .is_grouped = true}})},
      {"collectives/moe_combine_one_stage.cuh", exchanges(moe_combine, kRegistered),
       making_inputs_late},
      {"collectives/moe_combine_one_stage.cuh", exchanges(moe_combine, kRegistered)},
      {"collectives/moe_combine_push.cuh",
       around_an_empty_call({.op = moe_combine, .algorithm = push})},
      {"collectives/moe_dispatch_push.cuh",
       around_an_empty_call({.op = moe_dispatch, .algorithm = push})},
      {"collectives/moe_dispatch_write.cuh", direct_dispatches(), using_outputs_first},
      {"collectives/moe_dispatch_write.cuh", direct_dispatches(), checking_at_once},
      {"collectives/pulled_sums.cuh", thrice({.algorithm = pull_two_stage})},
      {"collectives/pulled_sums.cuh", thrice({.algorithm = pull_two_stage, .buffers = kRegistered}),
       making_inputs_late},
      {"collectives/reduce_scatter_one_stage.cuh",
       thrice({.op = reduce_scatter, .algorithm = one_stage, .buffers = kRegistered}),
       making_inputs_late},
      {"collectives/reduce_scatter_one_stage.cuh",
       thrice({.op = reduce_scatter, .algorithm = one_stage, .buffers = kRegistered})},
      {"collectives/reduce_scatter_push.cuh",
       around_an_empty_call({.op = reduce_scatter, .algorithm = push})},
      {"collectives/send_recv_batch.cuh", {}, sending_a_batch},
      {"collectives/send_recv_write.cuh",
       thrice({.op = send_recv, .algorithm = kWrite, .buffers = kRegistered}), checking_at_once},
      {"collectives/send_recv_write.cuh",
       thrice({.op = send_recv, .algorithm = kWrite, .buffers = kRegistered}), using_outputs_first},
      {"custom/kernel.cuh", {}, relaying},
      {"gemm/compose.cuh", gemms(gemm_all_to_all, kRegistered), using_outputs_first},
      {"gemm/compose.cuh",
       {{.op = gemm,
         .gemm = {.shape = {48, 8, 8}, .tiling = {.m = 64, .n = 64, .k = 64, .stages = 3}}}},
       feeding_at_once},
      {"gemm/epilogues.cuh", gemms(gemm_all_reduce)},
      {"gemm/pipeline.cuh", gemms(gemm)},
      {"gemm/prologues.cuh", gemms(all_gather_gemm)},
      {.file = "sync/compare.cuh", .calls = with_and_without_bias(), .is_quarrel = true},
      {.file = "sync/failure.cuh",
       .calls = {{.op = all_reduce_rmsnorm, .count = kUsualCount, .algorithm = push, .rows = 3},
                 {.op = all_reduce_rmsnorm, .count = kUsualCount, .algorithm = push, .rows = 6}},
       .is_quarrel = true},
      {"collectives/token_share.cuh", exchanges(moe_combine, kRegistered)},
      {"sync/gate.cuh", thrice({.algorithm = push}), changing_streams},
      {"sync/gate.cuh", thrice({.algorithm = push}), gate_after_replay},
      {"sync/gate.cuh", thrice({.algorithm = push}), feeding_across_streams},
      {"sync/lamport.cuh",
       thrice(
           {.count = 500, .dtype = DType::i32, .algorithm = push, .data = harness::Data::awkward})},
      {"sync/pipeline.cuh", thrice({.algorithm = two_stage})},
      {"sync/team.cuh", thrice({.algorithm = two_stage}), back_to_back},
      {"sync/team.cuh", thrice({.algorithm = read_push}), back_to_back},
      {"sync/team.cuh", thrice({.algorithm = one_stage, .buffers = kRegistered}), feeding_at_once},
      {"sync/team.cuh", thrice({.algorithm = two_stage, .buffers = kRegistered}), checking_at_once},
      {"sync/team.cuh", around_an_empty_call({.algorithm = push}), changing_streams},
      {"sync/team.cuh", around_an_empty_call({.algorithm = one_stage}), changing_streams},
      {"sync/tile_scheduler.cuh",
       {{.count = 100'000, .algorithm = two_stage, .buffers = kRegistered}}},
  };
}

}  // namespace jitccl::test
