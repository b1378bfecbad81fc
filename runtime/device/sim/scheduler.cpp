#include "runtime/device/sim/scheduler.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace jitccl::sim {
namespace {

constexpr std::size_t kMaxReportedBlocks = 32;

bool all_done(const Works& works) {
  return std::ranges::all_of(works, [](const auto& work) { return work->done; });
}

/// Lets go of the work's memory, and of a chain of earlier work.
void finish(Work& work) {
  work.ended = work.done = true;
  work.after.clear();
  work.mappings.reset();
  work.entry.reset();
}

}  // namespace

void Scheduler::submit(const std::shared_ptr<Work>& work) {
  work->view = hardware_.memory.everything();
  queued_[work->host->gpu].push_back(work);
  may_start_more_ = true;
}

bool Scheduler::is_idle() const { return std::ranges::all_of(queued_, &Works::empty); }

bool Scheduler::run() {
  if (grids_.empty()) reseed();
  const auto progress = [&] { return hardware_.memory.stores() + hardware_.threads_ended; };
  const u64 before = progress();
  while (step()) {
  }
  if (is_idle()) hardware_.memory.forget();
  return progress() != before;
}

/// Each burst of work has its own stream of numbers, so it replays whatever ran before it.
void Scheduler::reseed() {
  hardware_.random = Random();
  for (const Works& works : queued_) {
    if (works.empty()) continue;
    hardware_.random.stir(works.front()->host->seed);
    hardware_.random.stir(works.front()->number);
  }
  change_mood();
}

void Scheduler::change_mood() {
  Random& random = hardware_.random;
  mood_ = {.steps_left = random.spread(10),
           .ending_odds = random.spread(8),
           .overlaps = random.one_in(2)};
  if (blocks_.empty() || random.one_in(3)) return;
  const Block& victim = *blocks_[random.below(blocks_.size())];
  mood_.starved_gpu = victim.gpu();
  if (random.one_in(2)) mood_.starved_block = static_cast<int>(victim.index());
}

bool Scheduler::step() {
  Random& random = hardware_.random;
  while (std::exchange(may_start_more_, false)) start_work();
  if (mood_.steps_left-- == 0) change_mood();
  // Looking at what parked threads wait for is slow, so it is mostly left until it is needed.
  return (random.one_in(mood_.ending_odds) && end_a_kernel()) ||
         run_a_block(/*starved=*/false, /*try_parked=*/random.one_in(8)) ||
         run_a_block(/*starved=*/false, /*try_parked=*/true) || end_a_kernel() ||
         hardware_.memory.await_landing() || run_a_block(/*starved=*/true, /*try_parked=*/true);
}

bool Scheduler::run_a_block(bool starved, bool try_parked) {
  const std::size_t first = hardware_.random.below(blocks_.size());
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    const auto place = blocks_.begin() + static_cast<std::ptrdiff_t>((first + i) % blocks_.size());
    Block& block = **place;
    const bool is_victim =
        block.gpu() == mood_.starved_gpu &&
        (mood_.starved_block < 0 || std::cmp_equal(block.index(), mood_.starved_block));
    if (is_victim != starved || !(try_parked || block.has_ready_threads())) continue;
    if (!block.run(hardware_.random.spread(12))) continue;

    Grid& grid = block.grid();
    if (!grid.work->admits_next && grid.admitting == grid.work->blocks) {
      grid.work->admits_next = may_start_more_ = true;
    }
    if (block.has_ended()) {
      seated_threads_[block.gpu()] -= grid.work->threads;
      blocks_.erase(place);
      seat_blocks();
    }
    return true;
  }
  return false;
}

/// A kernel's last stores may stay on their way for a while after its last thread has ended.
bool Scheduler::end_a_kernel() {
  const auto grid = std::ranges::find_if(
      grids_, [](const Grid& each) { return each.trails.size() == each.work->blocks; });
  if (grid == grids_.end()) return false;
  Work& work = *grid->work;
  hardware_.memory.end_kernel(work.host->gpu, grid->trails);
  const bool stored = std::ranges::any_of(grid->trails, &Trail::last);
  work.view = stored ? hardware_.memory.everything() : grid->view;
  work.ended = may_start_more_ = true;
  grids_.erase(grid);
  return true;
}

bool Scheduler::may_start(const Work& work) const {
  if (all_done(work.after)) return true;
  return work.may_start_early && work.host->overlaps_kernels && mood_.overlaps &&
         work.after.size() == 1 && work.after.front()->admits_next;
}

void Scheduler::start_work() {
  for (Works& works : queued_) {
    for (const auto& work : works) {
      if (!work->started && may_start(*work)) {
        work->started = true;
        if (work->entry) {
          grids_.emplace_back(work);
        } else {
          work->action();
          work->ended = true;
        }
      } else if (!work->ended) {
        continue;
      }
      if (!all_done(work->after)) continue;
      for (const auto& earlier : work->after) work->view.merge(earlier->view);
      if (!work->ended) continue;
      finish(*work);
      may_start_more_ = true;
    }
    std::erase_if(works, [](const auto& work) { return work->done; });
  }
  seat_blocks();
}

void Scheduler::seat_blocks() {
  for (Grid& grid : grids_) {
    const Work& work = *grid.work;
    u32& seated = seated_threads_[work.host->gpu];
    while (grid.seated < work.blocks &&
           seated + work.threads <= kMultiprocessors * kThreadsPerMultiprocessor) {
      blocks_.push_back(std::make_unique<Block>(hardware_, grid, grid.seated++));
      seated += work.threads;
    }
  }
}

void Scheduler::nudge(std::chrono::nanoseconds passed) {
  hardware_.clock += passed;
  hardware_.memory.age();
  for (const auto& block : blocks_) block->nudge();
}

void Scheduler::report_if_deadlocked() const {
  if (std::ranges::any_of(blocks_, &Block::waits_for_clock)) return;
  std::vector<const Block*> sorted(blocks_.size());
  std::ranges::transform(blocks_, sorted.begin(), [](const auto& block) { return block.get(); });
  std::ranges::sort(sorted, {},
                    [](const Block* one) { return std::pair(one->gpu(), one->index()); });
  std::vector<std::string> waits;
  for (std::size_t i = 0; i < std::min(sorted.size(), kMaxReportedBlocks); ++i) {
    std::ranges::move(sorted[i]->describe_waits(), std::back_inserter(waits));
  }
  if (sorted.size() > kMaxReportedBlocks) {
    waits.push_back(fmt::format("and {} more blocks", sorted.size() - kMaxReportedBlocks));
  }
  for (const Grid& grid : grids_) {
    const Work& work = *grid.work;
    if (grid.seated == work.blocks) continue;
    waits.push_back(fmt::format("device {}, {}: {} blocks wait for room on a multiprocessor",
                                work.host->gpu, work.entry->name, work.blocks - grid.seated));
  }
  report_deadlock(waits);
}

void Scheduler::abandon(ErrorCode code, const std::string& reason) {
  blocks_.clear();
  grids_.clear();
  seated_threads_ = {};
  for (Works& works : queued_) {
    for (const auto& work : std::exchange(works, {})) {
      Host& host = *work->host;
      host.failure.emplace(code,
                           fmt::format("simulator, JITCCL_SIM_SEED={}: {}", host.seed, reason));
      finish(*work);
    }
  }
  hardware_.memory.forget();
}

}  // namespace jitccl::sim
