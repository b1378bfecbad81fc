#include "runtime/device/sim/machine.hpp"

#include <algorithm>
#include <cfenv>

namespace jitccl::sim {
namespace {

using namespace std::chrono_literals;

/// How long the machine waits for a rank's host thread before it runs without it.
constexpr auto kGrace = 500ms;
/// The step of the kernels' clock. It moves only while nothing can run, so a slow simulation
/// misses no deadline.
constexpr auto kTick = 50ms;

void drop_done(Works& works) {
  std::erase_if(works, [](const auto& work) { return work->done; });
}

void throw_if_failed(const Host& host) {
  if (host.failure) throw Error(*host.failure);
}

}  // namespace

/// Never destroyed, since a static object of the caller's may hold a device.
Machine& Machine::instance() {
  static Machine& machine = *new Machine;
  return machine;
}

Machine::HostPtr Machine::open(Host host) {
  const Lock lock(mutex_);
  if (!scheduler_) scheduler_ = std::make_unique<Scheduler>();
  return hosts_.emplace_back(std::make_shared<Host>(std::move(host)));
}

void Machine::close(const HostPtr& host) {
  const Lock lock(mutex_);
  std::erase(hosts_, host);
  hosts_changed_.notify_one();
  trim();
}

void Machine::trim() {
  if (!hosts_.empty() || is_serving_) return;
  scheduler_.reset();
  default_lanes_ = {};
}

Machine::Lock Machine::enter(Host& host) {
  Lock lock(mutex_);
  host.thread = std::this_thread::get_id();
  host.is_absent = false;
  return lock;
}

void Machine::expect_launches(Host& host) {
  const Lock lock = enter(host);
  host.takes_part = true;
}

Stream Machine::make_stream() {
  const Lock lock(mutex_);
  return lanes_.try_emplace(reinterpret_cast<Stream>(++last_id_)).first->first;
}

void Machine::destroy(Stream stream) {
  const Lock lock(mutex_);
  lanes_.erase(stream);
}

Machine::Lane& Machine::lane(const Host& host, Stream stream) {
  if (stream == nullptr) return default_lanes_[host.gpu];
  const auto found = lanes_.find(stream);
  if (found != lanes_.end()) return found->second;
  throw Error(ErrorCode::invalid_argument,
              "the stream is not one of the simulator's: pass null, or one from make_stream");
}

void Machine::enqueue(Stream stream, Work work, bool waits) {
  Host& host = *work.host;
  Lock lock = enter(host);
  throw_if_failed(host);
  Lane& target = lane(host, stream);
  drop_done(target.last);
  if (!target.capture && work.action && target.last.empty()) {
    work.action();
    return;
  }
  work.after = target.frontier();
  const auto added = std::make_shared<Work>(std::move(work));
  target.frontier() = {added};
  if (target.capture) {
    target.capture->graph.push_back(added);
    return;
  }
  submit(added);
  if (waits) wait(lock, host, {added});
}

void Machine::submit(const std::shared_ptr<Work>& work) {
  if (!is_serving_) std::thread(&Machine::serve, this).detach();
  is_serving_ = true;
  work->mappings = current_mappings();
  work->number = ++work->host->launches;
  work->host->takes_part = true;
  scheduler_->submit(work);
  last_arrival_ = Clock::now();
}

void Machine::order(Host& host, Stream earlier, Stream later) {
  const Lock lock = enter(host);
  Lane& from = lane(host, earlier);
  Lane& to = lane(host, later);
  if (&from == &to) return;
  if (to.capture && to.capture != from.capture) {
    throw Error(ErrorCode::device, "a stream in a capture cannot wait for work outside it");
  }
  to.capture = from.capture;
  std::ranges::copy(from.frontier(), std::back_inserter(to.frontier()));
}

u64 Machine::capture_id(Host& host, Stream stream) {
  const Lock lock = enter(host);
  const auto& capture = lane(host, stream).capture;
  return capture ? capture->id : 0;
}

void Machine::begin_capture(Host& host, Stream stream) {
  const Lock lock = enter(host);
  auto& capture = lane(host, stream).capture;
  if (capture) throw Error(ErrorCode::device, "the stream is already in a capture");
  capture = std::make_shared<Capture>(Capture{.id = ++last_id_});
}

Works Machine::end_capture(Host& host, Stream stream) {
  const Lock lock = enter(host);
  const auto capture = lane(host, stream).capture;
  const auto leave = [&](Lane& each) {
    if (each.capture == capture) each = {.last = std::move(each.last)};
  };
  for (auto& [handle, each] : lanes_) leave(each);
  std::ranges::for_each(default_lanes_, leave);
  return std::move(capture->graph);
}

void Machine::replay(Host& host, const Works& graph, Stream stream) {
  if (graph.empty()) return;
  const Lock lock = enter(host);
  throw_if_failed(host);
  Lane& target = lane(host, stream);
  std::map<const Work*, std::shared_ptr<Work>> copies;
  Works leaves;
  for (const auto& node : graph) {
    const auto& copy = copies[node.get()] = std::make_shared<Work>(*node);
    for (auto& earlier : copy->after) std::erase(leaves, earlier = copies.at(earlier.get()));
    if (copy->after.empty()) copy->after = target.last;
    leaves.push_back(copy);
    submit(copy);
  }
  target.last = std::move(leaves);
}

void Machine::synchronize(Host& host, Stream stream) {
  Lock lock = enter(host);
  const Lane& target = lane(host, stream);
  if (target.capture) throw Error(ErrorCode::device, "a stream in a capture cannot be waited for");
  wait(lock, host, target.last);
}

void Machine::synchronize_gpu(Host& host) {
  Lock lock = enter(host);
  wait(lock, host, scheduler_->unfinished(host.gpu));
}

void Machine::wait(Lock& lock, Host& host, Works works) {
  Waiter waiter{std::this_thread::get_id(), std::move(works)};
  drop_done(waiter.works);
  if (!waiter.works.empty()) {
    waiters_.push_back(&waiter);
    last_arrival_ = Clock::now();
    hosts_changed_.notify_one();
    work_done_.wait(lock, [&] { return waiter.works.empty(); });
  }
  throw_if_failed(host);
}

bool Machine::is_waiting(const Host& host) const {
  return !host.takes_part || std::ranges::count(waiters_, host.thread, &Waiter::thread) != 0;
}

/// Returns whether the kernels may run now.
bool Machine::await_hosts(Lock& lock) {
  const auto is_settled = [&](const HostPtr& host) { return is_waiting(*host) || host->is_absent; };
  if (std::ranges::all_of(hosts_, is_settled)) return true;
  hosts_changed_.wait_until(lock, last_arrival_ + kGrace);
  if (Clock::now() < last_arrival_ + kGrace) return false;
  for (const HostPtr& host : hosts_) host->is_absent = !is_waiting(*host);
  return true;
}

bool Machine::release_waiters() {
  const auto is_over = [](Waiter* waiter) {
    drop_done(waiter->works);
    return waiter->works.empty();
  };
  if (waiters_.remove_if(is_over) == 0) return false;
  last_arrival_ = Clock::now();
  work_done_.notify_all();
  return true;
}

/// For when every thread of every kernel waits.
void Machine::pass_time(Lock& lock, Clock::time_point& last_progress) {
  const bool nothing_can_come =
      !hosts_.empty() && !maps_other_processes(current_mappings()) &&
      std::ranges::all_of(hosts_, [&](const HostPtr& host) { return is_waiting(*host); });
  if (nothing_can_come) {
    // A thread may yet find a reason to stop waiting, such as a failure, when it looks around.
    // It takes a wait three looks to learn from the host that its peer has gone.
    for (int look = 0; look < 3; ++look) {
      scheduler_->nudge(kTick);
      if (scheduler_->run()) return;
    }
    scheduler_->report_if_deadlocked();
    return;
  }
  const Clock::duration stalled = Clock::now() - last_progress;
  if (stalled >= kTick) {
    // A look at the clock can itself take longer than a tick, and hosts wait in real time.
    const auto step = std::min<Clock::duration>(stalled, 5 * kTick);
    scheduler_->nudge(step);
    last_progress += step;
  } else {
    // Nothing announces another process's stores.
    hosts_changed_.wait_for(lock, std::clamp<Clock::duration>(stalled / 2, 100us, 5ms));
  }
}

/// The machine's thread, which lasts as long as there is work.
void Machine::serve() {
  std::fesetenv(FE_DFL_ENV);  // The thread that started this one may flush subnormals to zero.
  Lock lock(mutex_);
  Clock::time_point last_progress = Clock::now();
  while (!scheduler_->is_idle()) {
    if (!await_hosts(lock)) continue;
    try {
      if (scheduler_->run()) last_progress = Clock::now();
      if (release_waiters() || scheduler_->is_idle()) continue;
      pass_time(lock, last_progress);
    } catch (const Error& error) {
      scheduler_->abandon(error.code(), error.what());
    } catch (const std::exception& error) {
      scheduler_->abandon(ErrorCode::system, error.what());
    }
    release_waiters();
  }
  is_serving_ = false;
  trim();
}

}  // namespace jitccl::sim
