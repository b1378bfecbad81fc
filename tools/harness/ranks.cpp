#include "tools/harness/ranks.hpp"

#include <cstdlib>
#include <exception>
#include <mutex>
#include <thread>

#include "runtime/device/backend.hpp"

namespace jitccl::harness {
namespace {

constexpr std::chrono::minutes kPatience{10};

}  // namespace

Rank::Rank(const std::shared_ptr<Engine>& owner)
    : engine(*owner),
      comm(EngineAccess::wrap(owner)),
      queue(engine.device->make_queue()),
      stream(queue->stream()),
      mesh_("harness " + std::to_string(engine.group.board().id()), engine.group.rank(),
            engine.group.world(), engine.group.timeout() + kSlowStart) {}

void Rank::barrier() { gather(0); }

std::vector<double> Rank::gather(double value) {
  std::vector<double> values;
  for (const auto& message : mesh_.exchange("barrier", bootstrap::encode(value).bytes, kPatience)) {
    values.push_back(bootstrap::decode<double>(message));
  }
  return values;
}

void run_threads(int world, const std::function<void(int rank)>& body) {
  std::mutex mutex;
  std::exception_ptr failure;
  bool is_cause = false;
  const auto record = [&](bool cause) {
    const std::scoped_lock lock(mutex);
    if (failure && (is_cause || !cause)) return;
    failure = std::current_exception();
    is_cause = cause;
  };
  std::vector<std::jthread> threads;
  threads.reserve(world);
  for (int rank = 0; rank < world; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        body(rank);
      } catch (const Error& error) {
        record(error.code() != ErrorCode::peer_failed);
      } catch (...) {
        record(true);
      }
    });
  }
  threads.clear();
  if (failure) std::rethrow_exception(failure);
}

void run_ranks(const Setup& setup, const std::function<void(Rank&)>& body) {
  const BackendChoice choice = choose_backend(setup.settings.device, setup.settings);
  std::vector<std::shared_ptr<Device>> devices;
  if (setup.partition && setup.world > 1 && choice.backend->device_count() == 1) {
    devices = choice.backend->open_partitions({choice.family}, setup.world);
  }
  for (auto rank = static_cast<int>(devices.size()); rank < setup.world; ++rank) {
    devices.push_back(choice.backend->open({choice.family, rank % choice.backend->device_count()}));
  }
  const std::string group = Communicator::unique_group();
  run_threads(setup.world, [&](int index) {
    const auto open = [&] {
      return setup.intercept ? setup.intercept(index, devices[index]) : devices[index];
    };
    Rank rank(std::make_shared<Engine>(bootstrap::Membership{group, index, setup.world, index},
                                       setup.settings, open));
    body(rank);
  });
}

void run_launched_rank(const Settings& settings, const std::function<void(Rank&)>& body) {
  const bootstrap::Membership membership = bootstrap::from_launcher(environment_variable);
  const BackendChoice choice = choose_backend(settings.device, settings);
  const auto open = [&] {
    return choice.backend->open(
        {choice.family, membership.local_rank % choice.backend->device_count()});
  };
  Rank rank(std::make_shared<Engine>(membership, settings, open));
  body(rank);
}

void allow_many_streams() {
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
  ::setenv("GPU_MAX_HW_QUEUES", "32", /*replace=*/0);            // NOLINT(concurrency-mt-unsafe)
}

}  // namespace jitccl::harness
