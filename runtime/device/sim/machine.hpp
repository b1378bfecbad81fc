#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>

#include "runtime/device/sim/scheduler.hpp"

namespace jitccl::sim {

/// The simulated GPUs of this process, as host threads see them: streams, graphs and waiting.
///
/// Kernels run on a thread of the machine's own, and only while every rank's host thread waits for
/// them. What has been enqueued by then does not depend on how those threads were timed, so a seed
/// gives one schedule. A rank that stays away is waited for only briefly.
class Machine {
 public:
  using HostPtr = std::shared_ptr<Host>;

  static Machine& instance();

  HostPtr open(Host host);
  void close(const HostPtr& host);
  void expect_launches(Host& host);

  Stream make_stream();
  /// Its work goes on.
  void destroy(Stream stream);
  /// `waits` asks that a copy or fill be over when this returns, unless it is being captured.
  void enqueue(Stream stream, Work work, bool waits = false);
  void order(Host& host, Stream earlier, Stream later);
  /// The next two functions throw if the host's work was dropped for a fault or a deadlock.
  void synchronize(Host& host, Stream stream);
  void synchronize_gpu(Host& host);

  u64 capture_id(Host& host, Stream stream);
  void begin_capture(Host& host, Stream stream);
  Works end_capture(Host& host, Stream stream);
  void replay(Host& host, const Works& graph, Stream stream);

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Clock = std::chrono::steady_clock;

  struct Capture {
    u64 id = 0;
    Works graph;
  };
  struct Lane {
    Works last;  ///< What its next work follows.
    std::shared_ptr<Capture> capture;
    Works last_captured;

    Works& frontier() { return capture ? last_captured : last; }
  };
  struct Waiter {
    std::thread::id thread;
    Works works;
  };

  Lock enter(Host& host);
  Lane& lane(const Host& host, Stream stream);
  void submit(const std::shared_ptr<Work>& work);
  void wait(Lock& lock, Host& host, Works works);

  void serve();
  [[nodiscard]] bool is_waiting(const Host& host) const;
  bool await_hosts(Lock& lock);
  bool release_waiters();
  void pass_time(Lock& lock, Clock::time_point& last_progress);
  void trim();

  std::mutex mutex_;
  std::condition_variable hosts_changed_;
  std::condition_variable work_done_;
  std::vector<HostPtr> hosts_;
  std::list<Waiter*> waiters_;
  std::map<Stream, Lane> lanes_;
  std::array<Lane, kGpus> default_lanes_;
  u64 last_id_ = 0;
  Clock::time_point last_arrival_;
  std::unique_ptr<Scheduler> scheduler_;
  bool is_serving_ = false;
};

}  // namespace jitccl::sim
