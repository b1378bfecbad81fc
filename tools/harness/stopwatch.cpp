#include "tools/harness/stopwatch.hpp"

#include <algorithm>
#include <numeric>

#include "tools/harness/timing.hpp"

namespace jitccl::harness {

bool can_have(Op op, BufferKind buffer_kind) {
  if (op == Op::moe_all_reduce_rmsnorm) return buffer_kind == BufferKind::plain;
  return buffer_kind != BufferKind::registered_in_place || op == Op::all_reduce ||
         op == Op::all_reduce_rmsnorm || op == Op::all_to_all || op == Op::broadcast;
}

DeviceStopwatch::DeviceStopwatch(Rank& rank, const Operation& op, DType dtype,
                                 BufferKind buffer_kind, Product product, HiddenSizes hidden)
    : rank_(rank),
      op_(op),
      product_(product),
      hidden_(std::move(hidden)),
      call_{.op = op.id,
            .dtype = dtype,
            .buffers = buffer_kind == BufferKind::plain ? Buffers::plain : Buffers::registered,
            .in_place = buffer_kind == BufferKind::registered_in_place} {
  rank.engine.topology.shares_captured_buffers = false;
  rank.engine.topology.tunes_itself = false;
}

DeviceStopwatch::~DeviceStopwatch() {
  rank_.engine.topology.tuned_rules.erase(&op_);
  rank_.engine.topology.shares_captured_buffers = true;
}

void DeviceStopwatch::load(std::size_t bytes) {
  // Peers reach a rank's part directly only if it is whole packs, and a norm's row is 8 elements.
  const std::size_t unit =
      kLeastTunedBytes / kMaxRanks * (splits_input(op_.id) ? rank_.world() : 1);
  call_.count = bytes / unit * unit / size_of(call_.dtype);
  if (takes_tokens(op_.id)) call_.rows = call_.count / std::gcd(call_.count, kUsualHidden);
  if (takes_tokens(op_.id) && hidden_.contains(bytes)) {
    call_.count = bytes / size_of(call_.dtype);
    call_.rows = call_.count / hidden_.at(bytes);
  }
  call_.gemm.shape = {bytes, product_.n, product_.k};
  batch_.reset();
  batch_ = std::make_unique<Batch>(rank_, std::vector{call_});
  batch_->load(1);
}

void DeviceStopwatch::impose(const Choice& choice) {
  rank_.engine.topology.tuned_rules[&op_] = {TunedRule(choice, product_)};
  // The kernel is loaded before the capture starts. The batch has loaded those that send.
  if (batch_->work(0).needs_rehearsal) {
    batch_->rehearse();
  } else if (op_.id != Op::send_recv) {
    rank_.comm.prepare(op_.id, call_.dtype);
  }
}

double DeviceStopwatch::time(const Choice& choice, tuning::Effort effort) {
  impose(choice);
  const int calls =
      batch_->work(0).quick_repeats * (effort == tuning::Effort::careful ? kCarefulFactor : 1);
  return time_in_graph(rank_, calls, [&] { batch_->enqueue(); });
}

bool DeviceStopwatch::gives_right_results(const Choice& choice) {
  impose(choice);
  // Fresh inputs and poisoned outputs, or another candidate's results could pass for its own.
  const std::size_t mistakes = batch_->run(2).size();
  return std::ranges::max(rank_.gather(static_cast<double>(mistakes))) == 0;
}

}  // namespace jitccl::harness
