#include "runtime/multinode/network_watchdog.hpp"

#include <fmt/core.h>

#include <bit>

#include "runtime/base/deadline.hpp"
#include "runtime/engine/barrier.hpp"
#include "runtime/engine/failure_text.hpp"

namespace jitccl::multinode {
namespace {

constexpr std::chrono::milliseconds kLook{20};
/// A call that is known to fail goes on for this long, so that the other nodes hear why.
constexpr std::chrono::milliseconds kTimeToTell{500};

u64 read(u64& word) { return std::atomic_ref(word).load(); }

Failure blaming(Failure::Kind kind, u32 rank) {
  return {.kind = kind, .is_of_job = true, .call = u32{kNobody} << 16 | rank};
}

}  // namespace

NetworkWatchdog::NetworkWatchdog(Engine& engine, const Layout& layout,
                                 std::vector<Network*> networks)
    : engine_(engine),
      layout_(layout),
      networks_(std::move(networks)),
      kernel_(barrier_kernel(engine)),
      memory_(engine.device->allocate_host(sizeof(CallBoard))),
      board_(new (memory_.get()) CallBoard{}),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void NetworkWatchdog::launch(CallCheckArgs::Step step, const CallCheck& check,
                             const CheckedMessages& messages, Stream stream) {
  CallCheckArgs args{.board = board_,
                     .check = check,
                     .node_size = static_cast<u32>(layout_.node_size()),
                     .step = step,
                     .messages = messages};
  for (int peer = 0; peer < layout_.node_size(); ++peer) {
    args.names[peer] = static_cast<u16>(engine_.group.name_of(peer));
  }
  engine_.sequencer.fill_local_args(args.team, kernel_, stream, false);
  engine_.sequencer.launch({.function = kernel_.call_check.get(),
                            .args = std::as_bytes(std::span(&args, 1)),
                            .stream = stream,
                            .may_start_early = false},
                           false);
}

void NetworkWatchdog::follow(Stream stream) {
  // NCCL launches from threads of its own, for which that handle means another stream.
  constexpr std::uintptr_t kPerThreadStream = 2;
  if (reinterpret_cast<std::uintptr_t>(stream) == kPerThreadStream &&
      !engine_.device->info().target.is_simulated) {
    throw Error(ErrorCode::unsupported,
                "a call across nodes cannot use the per-thread default stream");
  }
  engine_.sequencer.follow(kernel_, stream);
}

void NetworkWatchdog::guard(const CallCheck& check, Stream stream,
                            const std::function<void()>& work, const CheckedMessages& messages) {
  launch(CallCheckArgs::open, check, messages, stream);
  try {
    work();
  } catch (const Error& error) {
    give_up(error.what());
  }
  launch(CallCheckArgs::close, check, messages, stream);
  if (has_given_up_) engine_.group.check();
}

bool NetworkWatchdog::is_busy() const {
  const u64 closed = read(board_->closed);
  return read(board_->opened) != closed;
}

CallCheck NetworkWatchdog::current_check() const {
  std::array<u64, sizeof(CallCheck) / sizeof(u64)> words{};
  for (std::size_t k = 0; k < words.size(); ++k) words[k] = read(board_->check[k]);
  return std::bit_cast<CallCheck>(words);
}

Failure NetworkWatchdog::judge() const {
  if (!is_busy()) return blaming(Failure::network, kNobody);
  if (read(board_->sent[0].fingerprint) == CallHeader::kFailed) {
    return std::bit_cast<Failure>(read(board_->sent[0].failure));
  }
  const CallCheck check = current_check();
  std::optional<Failure> absent;
  for (int k = 0; std::cmp_less(k, check.receives); ++k) {
    const u64 fingerprint = read(board_->received[k].fingerprint);
    if (fingerprint == read(board_->expected[k])) continue;
    if (fingerprint != 0) return std::bit_cast<Failure>(read(board_->received[k].failure));
    const u64 sender =
        check.own == kNobody ? read(board_->senders[k]) : layout_.ranks_of(k)[check.local_rank];
    if (!absent) absent = blaming(Failure::timeout, static_cast<u32>(sender));
  }
  return absent.value_or(blaming(Failure::timeout, check.partner));
}

bool NetworkWatchdog::is_doomed() const {
  if (engine_.group.failure() != nullptr) return true;
  const CallCheck check = current_check();
  for (int k = 0; std::cmp_less(k, check.receives); ++k) {
    const u64 fingerprint = read(board_->received[k].fingerprint);
    if (fingerprint != 0 && fingerprint != read(board_->expected[k])) return true;
  }
  return false;
}

void NetworkWatchdog::give_up(const std::optional<std::string>& async_error) {
  const std::scoped_lock lock(mutex_);
  if (has_given_up_) return;
  // First, since an aborted receive may leave garbage on the board.
  Failure failure = judge();
  if (async_error && failure.kind == Failure::timeout) failure.kind = Failure::network;
  std::atomic_ref(board_->verdict).store(std::bit_cast<u64>(failure));
  const Error error = describe(failure, engine_.group);
  engine_.group.record(
      {error.code(), async_error ? fmt::format("{} {}", error.what(), *async_error) : error.what(),
       error.rank()});
  has_given_up_.store(true, std::memory_order_release);
  for (Network* network : networks_) network->abort();
}

void NetworkWatchdog::watch(const std::stop_token& stop) {
  // A peer that waits within its own node knows better who is late, and gets the time to say so.
  const auto patience = engine_.group.timeout() * 3 / 2;
  std::mutex sleep;
  std::condition_variable_any never;
  std::unique_lock lock(sleep);
  u64 closed = 0;
  Deadline deadline(patience + kSlowStart + kLook);
  Deadline telling(kTimeToTell);
  while (
      !never.wait_for(lock, stop, kLook, [&] { return stop.stop_requested() || has_given_up_; })) {
    // A call that is still connecting has put no kernel on the board.
    const Error* const failure = engine_.group.failure();
    if (failure != nullptr && failure->code() == ErrorCode::aborted && !is_busy()) give_up({});
    const u64 closed_before = std::exchange(closed, read(board_->closed));
    if (!is_busy() || closed != closed_before) {
      deadline = Deadline(deadline.timeout());
      telling = Deadline(kTimeToTell);
      continue;
    }
    for (Network* network : networks_) {
      if (const auto async_error = network->async_error()) give_up(async_error);
    }
    if (deadline.is_interrupted()) {
      engine_.group.record(
          bootstrap::Group::interrupted(engine_.group.name_of(engine_.group.rank())));
    }
    if (!is_doomed()) telling = Deadline(kTimeToTell);
    const auto allowance = current_check().is_patient != 0 ? std::chrono::minutes(0) : kSlowStart;
    if (telling.passed() || deadline.left() <= allowance) give_up({});
  }
}

}  // namespace jitccl::multinode
