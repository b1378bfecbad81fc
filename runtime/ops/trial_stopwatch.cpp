#include "runtime/ops/trial_stopwatch.hpp"

#include "runtime/base/log.hpp"

namespace jitccl {
namespace {

constexpr std::size_t kMostCalls = 32;
constexpr int kCarefulReplays = 3;
/// The part of a search's time that goes to quick timings.
constexpr double kScreening = 0.7;

struct Reading {
  double us;
  double seconds_spent;
};

}  // namespace

TrialStopwatch::TrialStopwatch(Engine& engine, const Specialization& kernel, std::size_t most_bytes,
                               std::chrono::milliseconds budget)
    : engine_(engine),
      op_(operation(kernel.op)),
      dtype_(kernel.dtype),
      options_{.reduce = kernel.reduce},
      most_bytes_(most_bytes),
      budget_(budget),
      relaxed_(engine.device->ignore_captures()) {
  Device& device = *engine.device;
  engine.group.together("allocate memory to tune with", [&] {
    plain_ = device.allocate(2 * most_bytes, Transport::ipc, MemoryUse::data);
    queue_ = device.make_queue();
  });
  registered_ = engine.buffers.borrow(2 * most_bytes);
  for (std::byte* memory : {registered_, plain_.get()}) {
    device.fill(memory, 0, 2 * most_bytes / sizeof(u32), queue_->stream());
  }
  // A replay would not wait for earlier calls by itself.
  engine.sequencer.follow(engine.kernels.get(kernel), queue_->stream());
  engine.topology.shares_captured_buffers = false;
}

TrialStopwatch::~TrialStopwatch() {
  engine_.topology.shares_captured_buffers = true;
  engine_.topology.tuned_rules.erase(&op_);
  attempt([&] {
    engine_.device->synchronize(queue_->stream());
    engine_.sequencer.forget_graphs();
    engine_.buffers.give_back(registered_);
    engine_.group.together("free the memory of tuning", [&] { plain_.reset(); });
  });
}

bool TrialStopwatch::begin(BufferKind buffer_kind, std::size_t bytes, std::size_t searches_left) {
  auto* const memory = buffer_kind == BufferKind::plain ? plain_.get() : registered_;
  const std::byte* const zeros = buffer_kind == BufferKind::plain ? registered_ : plain_.get();
  const bool in_place = buffer_kind == BufferKind::registered_in_place;
  // Each rank's part is whole packs, and so is a row of the norm.
  const std::size_t unit = 2 * kPackBytes * engine_.topology.world;
  bytes -= bytes % unit;
  const Implementation& how = implementation_of(op_.id);
  call_.emplace(how.trial({how, memory, memory + (in_place ? 0 : most_bytes_),
                           bytes / size_of(dtype_), dtype_, queue_->stream(), options_},
                          zeros));
  const std::size_t written = how.outputs(engine_, *call_)[0].bytes;
  calls_ = static_cast<int>(
      std::clamp<std::size_t>(most_bytes_ / std::max(bytes, written), 1, kMostCalls));
  end_of_screening_ = spent_ + (budget_ - spent_) * kScreening / searches_left;
  has_timed_ = false;
  // A norm may leave out less than a row.
  const bool keeps_size = written > bytes / 2 && written <= bytes;
  return spent_ < budget_ && written <= most_bytes_ && (!in_place || keeps_size);
}

double TrialStopwatch::time(const Choice& choice, tuning::Effort effort) {
  const bool is_quick = effort == tuning::Effort::quick;
  if (std::exchange(has_timed_, true) && is_quick && spent_ > end_of_screening_) {
    return std::numeric_limits<double>::infinity();
  }
  engine_.topology.tuned_rules[&op_] = {TunedRule(choice)};
  const Queue::Replay replay = queue_->capture([&] {
    for (int call = 0; call < calls_; ++call) enqueue_within_node(engine_, *call_);
  });
  const int replays = is_quick ? 1 : kCarefulReplays;
  replay();  // This one hides how far apart the ranks start.
  const std::size_t first = queue_->stamp();
  for (int k = 0; k < replays; ++k) {
    replay();
    queue_->stamp();
  }
  engine_.device->synchronize(queue_->stream());
  engine_.sequencer.check();
  double least = std::numeric_limits<double>::infinity();
  for (int k = 0; k < replays; ++k)
    least = std::min(least, queue_->elapsed_us(first + k, first + k + 1));
  return slowest(least / calls_);
}

double TrialStopwatch::slowest(double us) {
  const Seconds spent = std::chrono::steady_clock::now() - start_;
  const auto own = [&] { return bootstrap::encode(Reading{us, spent.count()}); };
  double most = 0;
  for (const bootstrap::Message& message : engine_.group.gather("tune", own)) {
    const auto reading = bootstrap::decode<Reading>(message);
    most = std::max(most, reading.us);
    spent_ = std::max(spent_, Seconds(reading.seconds_spent));
  }
  return most;
}

}  // namespace jitccl
