#include "tests/runtime/device_test.hpp"

#include "runtime/device/backend.hpp"
#include "tests/support/skip.hpp"

namespace jitccl::test {

bool have_device() {
  // Kept open, or the driver would tear its context down after every test.
  static const auto device = []() -> std::shared_ptr<Device> {
    harness::allow_many_streams();
    const Settings settings = read_settings();
    try {
      const BackendChoice choice = choose_backend(settings.device, settings);
      return choice.backend->open({choice.family});
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found && error.code() != ErrorCode::unsupported) throw;
      (settings.device.starts_with("sim") ? skip : skip_without_gpu)(error.what());
      return nullptr;
    }
  }();
  return device != nullptr;
}

Setup setup(int world) {
  return {world, settings_for({.workspace_bytes = 4 * kMiB, .timeout = std::chrono::seconds(20)})};
}

Setup with_short_deadline(Setup setup) {
  setup.settings.timeout = std::chrono::seconds(1);
  return setup;
}

Setup with_cache(Setup ranks, const TempDir& folder) {
  ranks.settings.jit.cache.directory = folder / "cache";
  ranks.settings.jit.cache.read_only.clear();
  ranks.settings.jit.may_compile = true;
  return ranks;
}

Setup partitioned(Setup ranks) {
  ranks.partition = true;
  return ranks;
}

void use_tickets(Rank& rank) {
  rank.engine.topology.tuned_rules[&operation(Op::all_reduce)].emplace_back(
      Choice{Algorithm::two_stage, 64, 2});
}

std::vector<Algorithm> algorithms(Op op) {
  std::vector<Algorithm> all;
  for (const AlgorithmRow& method : operation(op).algorithms) all.push_back(method.algorithm);
  return all;
}

std::vector<Call> every_way(const Call& call) {
  std::vector<Call> calls;
  for (const Algorithm algorithm : algorithms(call.op)) {
    for (const Buffers buffers : {Buffers::plain, Buffers::registered}) {
      calls.push_back(call);
      calls.back().algorithm = algorithm;
      calls.back().buffers = buffers;
    }
  }
  return calls;
}

std::vector<Call> one_of_each(int world) {
  std::vector<Call> calls;
  for (const Operation* op : operations(Kind::collective)) {
    if (op->id == Op::all_reduce) continue;
    append(calls, every_way({.op = op->id, .count = std::size_t{3} * 328 * world, .rows = 3}));
  }
  return calls;
}

void expect_none(const std::vector<harness::Mistake>& mistakes) {
  CHECK_MESSAGE(mistakes.empty(), mistakes.front().text);
}

void expect_right(Rank& rank, const std::vector<Call>& calls, bool in_graph) {
  expect_none(Batch(rank, calls).run(calls.size(), in_graph));
}

void expect_right(const Setup& setup, const std::vector<Call>& calls, bool in_graph) {
  harness::run_ranks(setup, [&](Rank& rank) { expect_right(rank, calls, in_graph); });
}

void expect_poison_after_abort(Rank& rank, const std::vector<Call>& calls) {
  Batch batch(rank, calls);
  expect_none(batch.run(1));
  const Queue::Replay replay = rank.queue->capture([&] { batch.enqueue(); });
  batch.load(2);
  if (rank.index() == 0) rank.comm.abort();
  rank.barrier();
  // A call that needs no peer gives its right result until the news has come.
  replay();
  rank.engine.device->synchronize(rank.stream);
  rank.barrier();
  batch.load(3);
  replay();
  expect_none(batch.verify_poison());
  rank.barrier();
  batch.load(4);
  for (std::size_t call = 0; call < batch.size(); ++call) {
    const Error error = error_of([&] { batch.enqueue(call, rank.stream); });
    CHECK(error.code() == (rank.index() == 0 ? ErrorCode::aborted : ErrorCode::peer_failed));
    CHECK_MESSAGE(mentions(error, "rank 0 aborted"), error.what());
  }
  expect_none(batch.verify_poison());
}

Error error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error;
  }
  FAIL_CHECK("nothing was thrown");
  return {ErrorCode::system, "nothing was thrown"};
}

}  // namespace jitccl::test
