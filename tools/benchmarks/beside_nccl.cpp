// All-reduce before and after `prepare` has tuned it, beside NCCL's or RCCL's. Start a process for
// each GPU of one host, as for `Communicator::from_env`.

#include <fmt/core.h>

#include "runtime/multinode/network.hpp"
#include "tools/harness/timing.hpp"

namespace jitccl {
namespace {

constexpr std::array kSizes{8 * kKiB, 64 * kKiB, 256 * kKiB, kMiB, 8 * kMiB, 64 * kMiB};
/// NCCL's calls take long to capture.
constexpr int kCalls = 20;

std::unique_ptr<multinode::Network> connect(Engine& engine) {
  using Id = multinode::NetworkMaker::Id;
  std::unique_ptr<multinode::NetworkMaker> maker;
  const auto ids = engine.group.gather("open NCCL", [&] {
    maker = multinode::open_nccl(engine.device, engine.settings);
    return bootstrap::encode(engine.rank() == 0 ? maker->make_id() : Id{});
  });
  return maker->connect(bootstrap::decode<Id>(ids.front()), engine.rank(), engine.world());
}

void run() {
  setlinebuf(stdout);  // A report keeps the rows of a run that it has to end.
  Communicator comm = Communicator::from_env();
  harness::Rank rank({std::shared_ptr<void>(), &EngineAccess::of(comm)});
  comm.prepare(Op::all_reduce, DType::bf16);
  Topology& topology = rank.engine.topology;
  const auto network = connect(rank.engine);
  if (rank.index() == 0)
    fmt::print("   bytes built-in    tuned     NCCL  (us, in place, in a graph)\n");
  for (const std::size_t bytes : kSizes) {
    harness::Batch batch(rank, {{.count = bytes / 2}});
    void* const data = batch.outputs(0).front();
    rank.engine.device->fill(data, 0, bytes / 4, rank.stream);
    const auto ours = [&] { comm.all_reduce(data, data, bytes / 2, DType::bf16, rank.stream); };
    const auto theirs = [&] {
      network->all_reduce(data, bytes / 2, DType::bf16, ReduceOp::sum, rank.stream);
    };
    const TunedRules tuned = std::exchange(topology.tuned_rules, {});
    const double built_in_us = time_in_graph(rank, kCalls, ours);
    topology.tuned_rules = tuned;
    const double tuned_us = time_in_graph(rank, kCalls, ours);
    theirs();  // It connects at a first use.
    const double their_us = time_in_graph(rank, kCalls, theirs);
    if (rank.index() == 0)
      fmt::print("{:8} {:8.2f} {:8.2f} {:8.2f}\n", bytes, built_in_us, tuned_us, their_us);
  }
}

}  // namespace
}  // namespace jitccl

int main() try { jitccl::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
