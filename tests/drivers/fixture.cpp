#include "tests/drivers/fixture.hpp"

#include <algorithm>
#include <barrier>
#include <cstdlib>
#include <ranges>

#include "tests/support/skip.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::test {
namespace {

std::size_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

fake::State& fresh_state(const hip::Api& api) {
  fake::State* (*get)() = nullptr;
  api.library.bind(get, "fake_hip_state");
  return *get() = {};
}

}  // namespace

Settings fake_settings() {
  // A worker process keeps what its parent has set.
  if (!environment_variable("FAKE_HIP_WORKER")) {
    static const TempDir folder;
    ::setenv("JITCCL_CACHE_DIR", (folder / "cache").c_str(), 1);
    ::setenv("JITCCL_HIP_RUNTIME", FAKE_HIP, 1);
  }
  return read_settings();
}

bool can_compile(const std::string& arch) {
  try {
    jit::Jit(fake_settings().jit).compiler_for(jit::parse_target(arch));
    return true;
  } catch (const Error& error) {
    skip(error.what());
    return false;
  }
}

FakeHip::FakeHip()
    : api(fake_settings()), state(fresh_state(api)), descriptors_(open_descriptors()) {}

FakeHip::~FakeHip() {
  state.fault = {};
  CHECK_MESSAGE(state.live.empty(), "leaked: " << state.live.begin()->second);
  CHECK_MESSAGE(state.misuses.empty(), state.misuses.front());
  CHECK(open_descriptors() == descriptors_);
}

std::optional<Error> FakeHip::run_rank(const std::string& group, int rank, int world,
                                       const Body& body) const {
  std::optional<Error> failure;
  try {
    Options own = options;
    own.device_index = options.device_index.value_or(rank);
    Communicator comm = Communicator::join(group, rank, world, own);
    body(comm);
  } catch (const Error& error) {
    failure = error;
  }
  CHECK(api.take_last_error() == 0);
  return failure;
}

std::vector<std::optional<Error>> FakeHip::try_threads(
    int world, const Body& body, const std::function<void(int)>& start) const {
  const std::string group = Communicator::unique_group();
  std::vector<std::optional<Error>> errors(world);
  std::barrier ready(world);
  const auto run = [&](int rank) {
    const int elsewhere = (rank + 1) % static_cast<int>(state.gpus.size());
    api.set_device(elsewhere);
    ready.arrive_and_wait();
    if (start) start(rank);
    ready.arrive_and_wait();
    errors[rank] = run_rank(group, rank, world, body);
    int current = -1;
    api.get_device(&current);
    CHECK(current == elsewhere);
  };
  std::vector<std::jthread> ranks;
  ranks.reserve(world);
  for (int rank = 0; rank < world; ++rank) ranks.emplace_back(run, rank);
  ranks.clear();
  return errors;
}

void FakeHip::threads(int world, const Body& body) const {
  for (const auto& error : try_threads(world, body)) CHECK_MESSAGE(!error, text_of(error));
}

std::ptrdiff_t FakeHip::count(const std::string& kind) const {
  return std::ranges::count(state.live | std::views::values, kind);
}

}  // namespace jitccl::test
