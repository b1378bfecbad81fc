// Several nodes with the real NCCL, as mpirun.sh starts them.

#include <unistd.h>

#include <jitccl/mpi.hpp>

#include "runtime/device/backend.hpp"
#include "runtime/multinode/assembly.hpp"
#include "tests/multinode/cases.hpp"
#include "tests/runtime/uneven_cases.hpp"

namespace jitccl::test {
namespace {

struct Mpi {
  Mpi() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world);
  }
  Mpi(const Mpi&) = delete;
  Mpi& operator=(const Mpi&) = delete;
  ~Mpi() {
    int has_ended = 0;
    MPI_Finalized(&has_ended);
    if (has_ended == 0) MPI_Finalize();
  }
  int rank = 0;
  int world = 0;
};

const Mpi& mpi() {
  static const Mpi kMpi;
  return kMpi;
}

Rank join(std::chrono::seconds timeout) {
  const Settings settings =
      settings_for({.workspace_bytes = kMinWorkspaceBytes, .timeout = timeout});
  const auto all_gather = [](const void* mine, void* all, std::size_t bytes) {
    const auto count = static_cast<int>(bytes);
    MPI_Allgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, MPI_COMM_WORLD);
  };
  const auto open = [&](int local_rank) {
    return choose_backend(settings.device, settings).backend->open({.local_rank = local_rank});
  };
  return Rank(multinode::assemble(mpi().rank, mpi().world, all_gather, settings, {open}));
}

constexpr std::chrono::seconds kLong{30};
constexpr std::chrono::seconds kShort{2};

TEST_CASE("from_mpi joins the ranks of an MPI communicator") {
  NEEDS_DEVICE();
  CHECK(mentions(error_of([] { from_mpi(MPI_COMM_WORLD); }), "MPI_Init"));
  const int world = mpi().world;
  Communicator comm = from_mpi(MPI_COMM_WORLD);
  REQUIRE(comm.rank() == mpi().rank);
  const Buffer buffer = comm.allocate(sizeof(int));
  int value = comm.rank() + 1;
  comm.copy(buffer.data(), &value, sizeof value, nullptr);
  comm.all_reduce(buffer.data(), buffer.data(), 1, DType::i32, nullptr);
  comm.copy(&value, buffer.data(), sizeof value, nullptr);
  comm.synchronize(nullptr);
  CHECK(value == world * (world + 1) / 2);
}

TEST_CASE("every operation works across nodes, eagerly and in graphs") {
  NEEDS_DEVICE();
  Rank rank = join(kLong);
  REQUIRE(rank.comm.node_size() < rank.world());
  expect_right(rank, exact_calls(rank.world()), /*in_graph=*/true);
  expect_right(rank, exact_calls(rank.world()));
  expect_right(rank, large_calls(rank.world()));
  expect_one_sum(rank);
  expect_composites(rank);
  CHECK(all_send_then_receive(rank, 7, 9));
  expect_uneven_collectives(rank, 1001);
}

TEST_CASE("a late rank is named on every node") {
  NEEDS_DEVICE();
  Rank rank = join(kShort);
  expect_late_rank_named(rank, Op::all_gather);
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_CASE("a late rank is no hang for calls on two streams") {
  NEEDS_DEVICE();
  Rank rank = join(kShort);
  const auto other = rank.comm.make_stream();
  if (rank.index() != rank.world() - 1) {
    const Error error = error_of([&] {
      rank.comm.barrier(rank.stream);
      rank.comm.barrier(other.get());
      rank.comm.synchronize(other.get());
      rank.comm.synchronize(rank.stream);
    });
    CHECK_MESSAGE(error.code() == ErrorCode::timeout, error.what());
    rank.engine.device->synchronize_all();
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_CASE("an abort reaches every node") {
  NEEDS_DEVICE();
  Rank rank = join(kLong);
  expect_abort_heard(rank);
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_CASE("a node that passes another count is named") {
  NEEDS_DEVICE();
  Rank rank = join(kShort);
  expect_other_call_named(rank, Op::reduce_scatter, rank.world() - rank.comm.node_size(), true);
  MPI_Barrier(MPI_COMM_WORLD);
}

// It comes last, as it ends MPI and half of the processes.
TEST_CASE("a node that is lost under a graph is named, and the GPU stays usable") {
  NEEDS_DEVICE();
  {
    Rank rank = join(kShort);
    MPI_Finalize();
    const DeviceArray data(rank, std::vector(256, 1));
    const Queue::Replay replay = rank.queue->capture(
        [&] { rank.comm.all_reduce(data.data(), data.data(), 256, DType::i32, rank.stream); });
    replay();
    REQUIRE(data.read() == std::vector(256, rank.world()));
    const int first_lost = rank.world() - rank.comm.node_size();
    if (rank.index() >= first_lost) {
      ::sleep(1);  // Until the others have their results too.
      ::_exit(0);
    }
    ::sleep(2);
    replay();
    rank.engine.device->synchronize(rank.stream);
    const Error error = error_of([&] { rank.comm.check(); });
    CHECK_MESSAGE(error.rank() >= first_lost, error.what());
    std::vector got(256, 0);
    rank.engine.device->copy(got.data(), data.data(), 256 * sizeof(int), rank.stream);
    rank.engine.device->synchronize(rank.stream);
    CHECK(got == std::vector(256, -1));
  }
  expect_right(setup(1), {{.count = 100}});
}

}  // namespace
}  // namespace jitccl::test
