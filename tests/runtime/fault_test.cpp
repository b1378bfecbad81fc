// Ranks that are killed or disagree, as processes, and what they leave behind.

#include <malloc.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "runtime/base/deadline.hpp"
#include "runtime/device/backend.hpp"
#include "runtime/engine/barrier.hpp"
#include "tests/runtime/workers.hpp"
#include "tests/support/temp_dir.hpp"

namespace jitccl::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr int kVictim = 1;

/// What a communicator could leak, of what the system can count.
struct Holdings {
  static Holdings now() {
    Holdings counted{.descriptors = std::distance(fs::directory_iterator("/proc/self/fd"), {})};
    std::ifstream maps("/proc/self/maps");
    // Those of files, as stacks and heaps are kept for later threads.
    for (std::string line; std::getline(maps, line);) {
      if (line.find("memfd:") != std::string::npos || line.find("/dev/") != std::string::npos)
        ++counted.mappings;
    }
    return counted;
  }

  std::ptrdiff_t descriptors = 0;
  std::ptrdiff_t mappings = 0;
};

void expect_no_more_than(const Holdings& before) {
  const Holdings after = Holdings::now();
  CHECK(after.descriptors <= before.descriptors);
  CHECK(after.mappings <= before.mappings);
}

void die() { CHECK(::raise(SIGKILL) == 0); }

/// A process holds the lock of a cache entry for as long as it compiles it.
bool holds_a_file_lock() {
  for (const auto& descriptor : fs::directory_iterator("/proc/self/fdinfo")) {
    std::ifstream facts(descriptor.path());
    for (std::string line; std::getline(facts, line);) {
      if (line.starts_with("lock:")) return true;
    }
  }
  return false;
}

/// Has `fault` fail on three ranks, and then the survivors start anew.
void survive(const std::function<void(const std::string& group, int rank, Setup ranks)>& fault,
             bool victim_dies = true) {
  const auto job = bootstrap::from_launcher(environment_variable);
  for (const Transport transport : {Transport::ipc, Transport::vmm}) {
    Setup ranks = setup(job.world);
    ranks.settings.transport = transport;
    Rank warm_up = join_process(job.group + "/warm-up", job.rank, ranks);
    expect_right(warm_up, {{.count = 100}});
  }
  const Holdings before = Holdings::now();
  Setup ranks = setup(job.world);
  ranks.settings.timeout = 2s;
  const Error error = error_of([&] { fault(job.group + "/doomed", job.rank, ranks); });
  if (job.rank != kVictim) {
    CHECK_MESSAGE(error.rank() == kVictim, error.what());
    CHECK_MESSAGE(mentions(error, "rank 1"), error.what());
  }
  {
    Rank rank = join_process(job.group + "/again", victim_dies ? job.rank / 2 : job.rank,
                             setup(victim_dies ? 2 : 3));
    expect_right(rank, {{.count = 100}});
  }
  // A compile that was abandoned keeps its files until it ends.
  for (const Deadline wait(60s);
       Holdings::now().descriptors > before.descriptors && !wait.passed();) {
    std::this_thread::sleep_for(10ms);
  }
  expect_no_more_than(before);
}

void reduce(Rank& rank, std::size_t count, DType dtype) {
  const Buffer buffer = rank.comm.allocate(1024);
  rank.comm.all_reduce(buffer.data(), buffer.data(), count, dtype, rank.stream);
  rank.comm.synchronize(rank.stream);
}

void disagree(std::size_t count, DType dtype) {
  const auto fault = [&](const std::string& group, int index, const Setup& ranks) {
    Rank rank = join_process(group, index, ranks);
    for (const DType each : {DType::i32, DType::f32}) reduce(rank, 8, each);
    index == kVictim ? reduce(rank, count, dtype) : reduce(rank, 8, DType::i32);
  };
  survive(fault, /*victim_dies=*/false);
}

}  // namespace

TEST_SUITE("worker" * doctest::skip()) {
  TEST_CASE("killed in set-up") {
    NEEDS_DEVICE();
    struct Doomed : DeviceProxy {
      using DeviceProxy::DeviceProxy;
      Memory import_memory(const MemoryHandle& /*handle*/, int /*fd*/) override {
        return die(), nullptr;
      }
    };
    survive([](const std::string& group, int rank, const Setup& ranks) {
      join_process(group, rank, with_fault<Doomed>(ranks, kVictim));
    });
  }

  TEST_CASE("killed in a compile") {
    NEEDS_DEVICE();
    survive([](const std::string& group, int index, Setup ranks) {
      // The victim alone has a cold cache, so it is the one that compiles, under the entry's lock.
      if (index == kVictim) ranks.settings.jit.cache.directory = fs::temp_directory_path() / "cold";
      Rank rank = join_process(group, index, ranks);
      if (index == kVictim) {
        std::thread([] {
          while (!holds_a_file_lock()) std::this_thread::sleep_for(1ms);
          die();
        }).detach();
      }
      rank.comm.prepare(Op::all_reduce_rmsnorm, DType::f32);
    });
  }

  TEST_CASE("killed between calls") {
    NEEDS_DEVICE();
    survive([](const std::string& group, int index, const Setup& ranks) {
      Rank rank = join_process(group, index, ranks);
      const Buffer buffer = rank.comm.allocate(1024);
      reduce(rank, 8, DType::i32);
      rank.barrier();
      if (index == kVictim) die();
      rank.comm.all_reduce(buffer.data(), buffer.data(), 8, DType::i32, rank.stream);
      CHECK(mentions(error_of([&] { rank.comm.synchronize(rank.stream); }), "which has gone"));
      rank.comm.check();
    });
  }

  TEST_CASE("another count") {
    NEEDS_DEVICE();
    disagree(16, DType::i32);
  }

  TEST_CASE("another dtype") {
    NEEDS_DEVICE();
    disagree(8, DType::f32);
  }
}

TEST_SUITE_BEGIN("faults");

TEST_CASE(
    "a rank that is killed or disagrees is named, and the others start anew with nothing left") {
  NEEDS_DEVICE();
  for (const std::string fault : {"killed in set-up", "killed in a compile", "killed between calls",
                                  "another count", "another dtype"}) {
    CAPTURE(fault);
    const TempDir folder;
    const std::vector<int> statuses = run_workers(3, fault, {"TMPDIR=" + folder.path().string()});
    CHECK(statuses[0] == 0);
    CHECK(statuses[kVictim] == (fault.starts_with("killed") ? SIGKILL : 0));
    CHECK(statuses[2] == 0);
    for (const auto& entry : fs::recursive_directory_iterator(folder.path()))
      CHECK_FALSE(entry.is_socket());
  }
}

TEST_CASE("a thousand communicators leak nothing") {
  NEEDS_DEVICE();
  static std::string image;
  static std::vector<std::string> entry_points;
  struct Witness : DeviceProxy {
    using DeviceProxy::DeviceProxy;
    std::vector<Function> load(std::string_view its, std::span<const std::string> names) override {
      if (names.front().starts_with("all_reduce")) {
        image = its;
        entry_points.assign(names.begin(), names.end());
      }
      return DeviceProxy::load(its, names);
    }
  };
  // On a shared GPU every set-up needs the barrier. While this keeps it loaded, the driver's heap
  // grows only with the all-reduce's module.
  std::array<Function, 2> barrier;
  harness::run_ranks(
      setup(2), [&](Rank& rank) { barrier.at(rank.index()) = barrier_kernel(rank.engine).entry; });
  Setup ranks = with_fault<Witness>(setup(2), 0);
  const auto cycle = [&](int count) {
    for (int i = 0; i < count; ++i) {
      ranks.settings.transport = i % 2 == 0 ? Transport::ipc : Transport::vmm;
      harness::run_ranks(ranks, [&](Rank& rank) {
        // A GPU could not hold these if they leaked. The simulator's pages are not touched.
        const Buffer buffer = rank.comm.allocate(128 * kMiB);
        if (i % 10 < 2) reduce(rank, 8, DType::i32);
      });
    }
  };
  cycle(20);
  const Holdings before = Holdings::now();
  const auto growth_of_heap = [](const auto& work) {
    const std::size_t heap = ::mallinfo2().uordblks;
    work();
    return std::max(::mallinfo2().uordblks, heap) - heap;
  };
  const std::size_t growth = growth_of_heap([&] { cycle(1000); });
  expect_no_more_than(before);

  // NVIDIA's driver keeps a little of every module that it has unloaded. So as many are loaded with
  // no communicator, and what that costs is not held against one.
  constexpr std::size_t kLoads = 400;
  const BackendChoice choice = choose_backend(ranks.settings.device, ranks.settings);
  const auto device = choice.backend->open({choice.family});
  const std::size_t of_driver = growth_of_heap([&] {
    for (std::size_t i = 0; i < kLoads; ++i) device->load(image, entry_points);
  });
  CHECK(of_driver < kLoads * image.size() / 2);  // Or else the modules were never unloaded.
  // Less than 100 bytes a rank, which is what the allocator's own caches can add.
  CHECK(growth < of_driver + 200'000);
}

TEST_SUITE_END();

}  // namespace jitccl::test
