#include "runtime/device/sim/block.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

namespace jitccl::sim {
namespace {

/// More than any wait spins between two looks at the clock.
constexpr u16 kFreeSpins = 256;

}  // namespace

Block::Block(Hardware& hardware, Grid& grid, u32 index)
    : hardware_(hardware),
      grid_(grid),
      index_(index),
      live_(grid.work->threads),
      history_{.id = ++hardware.blocks_made, .gpu = static_cast<u8>(grid.work->host->gpu)},
      threads_(live_),
      ready_(live_) {
  std::iota(ready_.begin(), ready_.end(), 0);
  for (const u16 i : ready_) {
    threads_[i].history = {.block = &history_, .index = i, .view = grid.work->view};
  }
}

Block::~Block() { grid_.work->entry->module->forget(shared_); }

void Block::thread_main() {
  const Work& work = *running_block->grid_.work;
  work.entry->run(work.args.data());
}

bool Block::run(u32 turns) {
  Random& random = hardware_.random;
  if (ready_.empty() || random.one_in(8)) wake_sleepers();
  if (ready_.empty()) return false;

  const Work& work = *grid_.work;
  work.entry->module->swap_in(shared_);
  hooks().position = {.threads = work.threads, .block = index_, .blocks = work.blocks};
  running_block = this;
  // Neighbouring threads touch neighbouring memory, so taking them in order is much the faster.
  const u32 jump_odds = random.one_in(8) ? 1 : 64;
  for (bool jumps = true; turns != 0 && !ready_.empty(); --turns) {
    if (jumps) std::swap(ready_[random.below(ready_.size())], ready_.back());
    Thread& thread = threads_[ready_.back()];
    ready_.pop_back();
    take_turn(thread);
    jumps = (!ready_.empty() && ready_.back() == thread.history.index) || random.one_in(jump_odds);
  }
  if (live_ != 0 && ready_.empty() && parked_.empty() && awaiting_.empty()) {
    report_deadlock(describe_waits());
  }
  return true;
}

void Block::take_turn(Thread& thread) {
  running_thread = &thread;
  hooks().position.thread = thread.history.index;
  accesses_left_ = hardware_.random.one_in(4) ? hardware_.random.spread(6) : 512;
  hardware_.memory.tick();
  const bool returned = thread.fiber.resume(hardware_.stack, thread_main);
  if (!fault_.empty()) {
    throw Error(ErrorCode::device,
                fmt::format("{}, thread {}: {}", name(), thread.history.index, fault_));
  }
  if (returned) end(thread);
}

void Block::end(Thread& thread) {
  thread.state = State::ended;
  ++hardware_.threads_ended;
  grid_.view.merge(thread.history.view);
  if (--live_ != 0) {
    open_barrier_if_full();  // As on a GPU, a barrier does not wait for a thread that has ended.
    return;
  }
  admit_next();
  grid_.trails.push_back(history_.trail);
}

void Block::admit_next() {
  if (!std::exchange(admits_next_, true)) ++grid_.admitting;
}

void Block::wake(std::vector<u16>& threads) {
  ready_.insert(ready_.end(), threads.begin(), threads.end());
  threads.clear();
}

void Block::open_barrier_if_full() {
  if (barrier_.arrived.size() != live_ || barrier_.is_split) return;
  barrier_.outcome = std::exchange(barrier_.votes, true);
  for (const u16 i : barrier_.arrived) threads_[i].history.view = barrier_.view;
  history_.ordered = history_.trail.last;
  wake(barrier_.arrived);
}

bool Block::previous_has_ended() const {
  return std::ranges::all_of(grid_.work->after, [](const auto& work) { return work->ended; });
}

void Block::wake_sleepers() {
  if (!awaiting_.empty() && previous_has_ended()) wake(awaiting_);
  const auto has_changed = [](const Polls::Poll& poll) {
    return Polls::digest(WeakMemory::newest(poll.address)) != poll.digest;
  };
  std::erase_if(parked_, [&](u16 i) {
    const Polls& polls = threads_[i].polls;
    const std::span kept(polls.last.data(), std::min(polls.count, Polls::kKept));
    if (polls.retry > hardware_.memory.now() && std::ranges::none_of(kept, has_changed)) {
      return false;
    }
    ready_.push_back(i);
    return true;
  });
}

void Block::nudge() {
  for (const u16 i : parked_) threads_[i].free_spins = kFreeSpins;
  wake(parked_);
}

bool Block::waits_for_clock() const {
  return std::ranges::any_of(parked_, [&](u16 i) { return threads_[i].polls.count == 0; });
}

std::string Block::name() const {
  return fmt::format("device {}, {}, block {}", gpu(), grid_.work->entry->name, index_);
}

std::string Block::describe(const Thread& thread) const {
  if (thread.state == State::at_barrier) return "at the block barrier";
  if (thread.state == State::at_exchange) return "for the rest of the wave";
  if (thread.state == State::awaiting_kernel) return "for the stream's previous kernel";
  const Polls& polls = thread.polls;
  if (polls.count == 0) return "for the clock";
  return fmt::format("for a store to {}{}",
                     grid_.bounds.describe(polls.last[(polls.count - 1) % Polls::kKept].address),
                     polls.count > 1 ? ", or to another polled address," : "");
}

std::vector<std::string> Block::describe_waits() const {
  std::vector<std::pair<const Thread*, int>> groups;  // The first thread of each, and its size.
  for (const Thread& thread : threads_) {
    if (thread.state == State::ended || thread.site.file == nullptr) continue;
    const auto alike = std::ranges::find_if(groups, [&](const auto& group) {
      return group.first->state == thread.state && group.first->site.line == thread.site.line;
    });
    ++(alike != groups.end() ? *alike : groups.emplace_back(&thread, 0)).second;
  }
  std::vector<std::string> lines;
  lines.reserve(groups.size());
  for (const auto& [first, size] : groups) {
    lines.push_back(fmt::format("{}: thread {}{} waits {} at {}:{}", name(), first->history.index,
                                size > 1 ? fmt::format(" (and {} more)", size - 1) : "",
                                describe(*first), first->site.file, first->site.line));
  }
  return lines;
}

void report_deadlock(const std::vector<std::string>& waits) {
  std::string text = "deadlock.";
  for (const std::string& line : waits) text += "\n  " + line;
  // The code with which a GPU's kernels would end, after their deadline.
  throw Error(ErrorCode::timeout, text);
}

}  // namespace jitccl::sim
