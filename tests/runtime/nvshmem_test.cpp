// The NVSHMEM transport. A process has one NVSHMEM, so every case runs in workers of its own.

#include "jit/shared_library.hpp"
#include "runtime/memory/nvshmem_api.hpp"
#include "tests/runtime/gemm_test.hpp"
#include "tests/runtime/workers.hpp"
#include "tests/support/skip.hpp"

namespace jitccl::test {
namespace {

jit::LibrarySearch search() {
  const Settings settings = read_settings();
  return {.what = "NVSHMEM 3",
          .sonames = {"libnvshmem_host.so.3"},
          .variable = "JITCCL_NVSHMEM",
          .chosen = settings.nvshmem,
          .folders = settings.jit.toolchain.library_folders};
}

Rank join_over_nvshmem(const bootstrap::Membership& job, const std::string& name) {
  Setup ranks = setup(job.world);
  ranks.settings.transport = Transport::nvshmem;
  return join_process(job.group + name, job.rank, ranks);
}

bool have_nvshmem() {
  if (!have_device()) return false;
  try {
    jit::locate_library(search());
  } catch (const Error& error) {
    skip(error.what());
    return false;
  }
  // NOLINTBEGIN(concurrency-mt-unsafe)
  ::setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 1);
  ::setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 1);
  ::setenv("NVSHMEM_DISABLE_NCCL", "1", 1);
  // NOLINTEND(concurrency-mt-unsafe)
  return true;
}

}  // namespace

TEST_SUITE("worker" * doctest::skip()) {
  TEST_CASE("starting NVSHMEM") {
    const auto job = bootstrap::from_launcher(environment_variable);
    Buffer survivor;
    {
      Rank brief = join_over_nvshmem(job, "/brief");
      expect_right(brief, {{.count = 100}});
    }
    void* first_place = nullptr;
    {
      Rank rank = join_over_nvshmem(job, "/first");
      CHECK(rank.comm.transport() == Transport::nvshmem);
      std::vector<Call> calls = every_way({.count = 4104});
      append(calls, one_of_each(job.world));
      for (const Op op : kFusedOps) calls.push_back(gemm_call(op, {6, 72, 24}));
      expect_right(rank, calls);
      expect_right(rank, calls, /*in_graph=*/true);
      first_place = rank.comm.allocate(kMiB).data();
      CHECK(rank.comm.allocate(kMiB).data() ==
            first_place);  // The first has gone back to the heap.
      if (job.rank == 0)
        survivor = rank.comm.allocate(64);
      else
        rank.comm.allocate(64);
    }
    // NVSHMEM cannot end now, as rank 0 keeps a buffer.
    Rank rank = join_over_nvshmem(job, "/second");
    expect_right(rank, every_way({.count = 100}));
  }

  TEST_CASE("joining NVSHMEM") {
    NEEDS_DEVICE();
    const auto job = bootstrap::from_launcher(environment_variable);
    using nvshmem::InitAttributes;
    using nvshmem::UniqueId;
    const jit::SharedLibrary library(search());
#define JITCCL_BIND(member, symbol, ...) \
  [[maybe_unused]] const auto member =   \
      reinterpret_cast<std::add_pointer_t<__VA_ARGS__>>(library.require(#symbol));
    JITCCL_NVSHMEM_FUNCTIONS(JITCCL_BIND)
#undef JITCCL_BIND

    // The application numbers its PEs the other way round.
    Rank plain = join_process(job.group + "/plain", job.rank, setup(job.world));
    UniqueId id;
    if (job.rank == job.world - 1) REQUIRE(unique_id(&id) == 0);
    id = bootstrap::decode<UniqueId>(
        plain.engine.group.gather("id", [&] { return bootstrap::encode(id); }).back());
    void* own = nullptr;
    plain.engine.device->while_current([&] {
      InitAttributes attributes{
          .arguments = {
              .unique_id = {.id = &id, .rank = job.world - 1 - job.rank, .ranks = job.world}}};
      REQUIRE(start(nvshmem::kInitWithUniqueId, &attributes) == 0);
      own = allocate(kMiB);
    });

    {
      Rank rank = join_over_nvshmem(job, "/joined");
      expect_right(rank, every_way({.count = 4104}));
      CHECK(pointer_on(rank.comm.allocate(64).data(), own_pe()) != nullptr);
      const Buffer registered = rank.comm.register_buffer(own, kMiB);
      CHECK(registered.is_shared());
      std::vector values(1024, job.rank + 1);
      rank.comm.copy(own, values.data(), 4096, rank.stream);
      rank.comm.all_reduce(own, own, 1024, DType::i32, rank.stream,
                           {.algorithm = Algorithm::two_stage});
      rank.comm.copy(values.data(), own, 4096, rank.stream);
      rank.comm.synchronize(rank.stream);
      CHECK(values == std::vector(1024, job.world * (job.world + 1) / 2));
      CHECK(mentions(error_of([&] { join_over_nvshmem({Communicator::unique_group()}, ""); }),
                     "1 ranks and 2 PEs"));
    }
    CHECK(status() >= nvshmem::kStatusInitialized);
    plain.engine.device->while_current(end);
  }
}

TEST_SUITE_BEGIN("nvshmem");

TEST_CASE("every operation works over an NVSHMEM that the communicator starts") {
  if (!have_nvshmem()) return;
  for (const int status : run_workers(3, "starting NVSHMEM")) CHECK(status == 0);
}

TEST_CASE("a communicator joins the application's NVSHMEM, and registers its memory") {
  if (!have_nvshmem()) return;
  for (const int status : run_workers(2, "joining NVSHMEM")) CHECK(status == 0);
}

TEST_CASE("threads cannot share an NVSHMEM") {
  if (!have_nvshmem()) return;
  Setup ranks = setup(2);
  ranks.settings.transport = Transport::nvshmem;
  CHECK(mentions(error_of([&] { harness::run_ranks(ranks, [](Rank&) {}); }),
                 "a process for each rank"));
}

TEST_SUITE_END();

}  // namespace jitccl::test
