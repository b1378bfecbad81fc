// Usage: benchmark_soak [CALLS [RANKS [SEED]]]
//
// Runs random calls in random order, with random delays and cuBLASLt's kernels between them, and
// checks every result bit for bit. The ranks are threads, or else the processes that a launcher has
// started, whose number then replaces RANKS.
//
// The host's reference is too slow for a million calls. So a pool of calls is run and checked
// against it for a few sets of inputs, and the memory before and after is kept. A round restores
// one of those sets, runs the pool in a new order or as a graph, and compares all memory, guard
// bytes included, on the device.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "jit/text.hpp"
#include "tools/harness/batch.hpp"
#include "tools/harness/cublas.hpp"

namespace jitccl::harness {
namespace {

constexpr std::size_t kPoolCalls = 250;
constexpr std::size_t kRoundsOfAPool = 1000;
constexpr std::size_t kInputSets = 2;
/// Small, so that the larger calls go through it in pieces.
constexpr std::size_t kWorkspaceBytes = 8 * kMiB;
constexpr double kLargestCount = 1 << 20;
constexpr std::size_t kDelayBytes = 32 * kMiB;

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine(seed) {}
  std::size_t below(std::size_t bound) { return engine() % bound; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }
  /// Every order of magnitude is as likely.
  std::size_t up_to(double most) {
    return static_cast<std::size_t>(std::pow(most, static_cast<double>(below(1001)) / 1000));
  }
  auto among(const auto& values) { return values[below(values.size())]; }

  std::mt19937_64 engine;
};

Call random_gemm(Call call, Random& random, std::size_t world) {
  call.algorithm = random.among(operation(call.op).algorithms).algorithm;
  call.gemm = {.shape = {world * random.up_to(64), 8 * random.up_to(32), 8 * random.up_to(16)},
               .tiling = {64, 64}};
  return call;
}

MoeCall random_routing(Random& random) {
  return {.top_k = static_cast<int>(random.up_to(8)),
          .experts = static_cast<int>(random.up_to(256)),
          .is_skewed = random.one_in(2),
          .is_ragged = random.one_in(2),
          .is_grouped = random.one_in(2),
          .alignment = random.up_to(4),
          .has_scales = random.one_in(2),
          .ids_are_i64 = random.one_in(2)};
}

Call random_collective(Call call, Random& random, std::size_t world) {
  const Operation& op = operation(call.op);
  if (!op.dtypes.empty()) call.dtype = random.among(op.dtypes);
  if (op.reductions.size() > 1 && random.one_in(4))
    call.reduce = random.among(op.reductions_of(call.dtype));
  if (random.one_in(2)) call.algorithm = random.among(op.algorithms).algorithm;
  call.has_counts = random.one_in(6);
  call.in_place = !call.has_counts && random.one_in(3);
  call.offset = random.one_in(5) ? 1 : 0;
  call.peer = static_cast<int>(random.below(world));
  call.count = random.up_to(random.one_in(8) ? kLargestCount : kLargestCount / 32) - 1;
  if (takes_tokens(op.id)) {
    call.rows = random.up_to(32);
    call.count = call.rows * (is_norm(op.id) || random.one_in(2) ? 8 : 1) * random.up_to(1024);
    call.moe = random_routing(random);
  }
  if (is_norm(op.id)) return call;
  if (random.one_in(3)) call.data = Data::awkward;
  if (splits_input(op.id)) call.count -= call.count % world;
  return call;
}

Call random_call(Random& random, std::size_t world) {
  static const auto kCollectives = operations(Kind::collective);
  constexpr ByKind<decltype(&random_gemm)> kFillers{&random_collective, &random_gemm};
  const Operation& op = *random.among(random.one_in(20) ? operations() : std::span(kCollectives));
  Call call{.op = op.id};
  call.buffers = static_cast<Buffers>(random.below(static_cast<int>(Buffers::plain_vmm) + 1));
  return kFillers[op.kind()](call, random, world);
}

const CustomKernel& comparison() {
  static const CustomKernel kKernel(R"(
template <int World>
JITCCL_ENTRY void compare(Ranks<World>& ranks, Tensor<i32> got, Tensor<i32> expected, Output<i32> verdict) {
  ranks.each(got.packs(), [&](i64 i) {
    const Pack a = got.pack(i);
    const Pack b = expected.pack(i);
    for (int k = 0; k < 4; ++k) {
      if (a.word[k] != b.word[k]) verdict.set(0, 1);
    }
  });
})");
  return kKernel;
}

/// Another library's kernels, where it is there: every algorithm that cuBLASLt suggests for a
/// decode step's product and for a larger one. They bring clusters, split sums and memsets.
class Bystander {
 public:
  explicit Bystander(Rank& rank) {
    if (!CublasGemm::is_available(rank)) return;
    constexpr std::size_t kN = 8192;
    constexpr std::size_t kK = 2048;
    for (Buffer* matrix : {&operands_, &product_}) *matrix = rank.comm.allocate(2 * kN * kK);
    for (const std::size_t rows : {16, 256}) {
      gemms_.emplace_back(rank, GemmShape{rows, kN, kK}, DType::bf16, WeightLayout::nk)
          .warm_up(operands_.data(), operands_.data(), product_.data());
    }
  }

  [[nodiscard]] bool is_there() const { return !gemms_.empty(); }
  void enqueue(Random& random) {
    CublasGemm& gemm = gemms_[random.below(gemms_.size())];
    gemm.choose(random.engine());
    gemm.enqueue(operands_.data(), operands_.data(), product_.data());
  }

 private:
  Buffer operands_;
  Buffer product_;
  std::vector<CublasGemm> gemms_;
};

class Pool {
 public:
  Pool(Rank& rank, const std::vector<Call>& calls, std::uint64_t seed)
      : rank_(rank),
        batch_(rank, calls),
        order_(calls.size()),
        verdict_(rank.comm.allocate(kPackBytes)),
        junk_(rank.comm.allocate(kDelayBytes)) {
    std::iota(order_.begin(), order_.end(), 0);
    for (auto& [before, after] : sets_) {
      batch_.load(++seed);
      before = snapshot();
      batch_.enqueue();
      for (const Mistake& mistake : batch_.verify()) throw std::runtime_error(mistake.text);
      after = snapshot();
    }
    replay_ = rank.queue->capture([&] { batch_.enqueue(); });
  }

  /// `common` is the same on all ranks.
  void run_round(Random& common, Random& own, Bystander& bystander) {
    Communicator& comm = rank_.comm;
    Device& device = *rank_.engine.device;
    const auto& [before, after] = sets_.at(common.below(sets_.size()));
    const auto memory = batch_.memory();
    for (std::size_t k = 0; k < memory.size(); ++k) {
      comm.copy(memory.at(k).data(), before[k].data(), memory.at(k).size(), rank_.stream);
    }
    device.fill(verdict_.data(), 0, 1, rank_.stream);
    common.one_in(4) ? replay_() : enqueue_shuffled(common, own, bystander);
    for (std::size_t k = 0; k < memory.size(); ++k) compare(memory.at(k), after[k]);
    int differs = 0;
    comm.synchronize(rank_.stream);
    comm.copy(&differs, verdict_.data(), sizeof differs, rank_.stream);
    comm.synchronize(rank_.stream);
    if (differs == 0) return;
    throw std::runtime_error(
        fmt::format("rank {}'s memory differs from that of the checked run", rank_.index()));
  }

 private:
  using Snapshot = std::vector<Buffer>;

  void enqueue_shuffled(Random& common, Random& own, Bystander& bystander) {
    Device& device = *rank_.engine.device;
    std::ranges::shuffle(order_, common.engine);
    for (const std::size_t call : order_) {
      if (own.one_in(16)) device.fill(junk_.data(), 0, own.up_to(kDelayBytes / 4.0), rank_.stream);
      if (own.one_in(1024)) std::this_thread::sleep_for(std::chrono::microseconds(own.up_to(2000)));
      if (bystander.is_there() && own.one_in(16)) bystander.enqueue(own);
      batch_.enqueue(call, rank_.stream);
    }
  }

  Snapshot snapshot() {
    Snapshot copies;
    for (const auto arena : batch_.memory()) {
      copies.push_back(rank_.comm.allocate(arena.size()));
      rank_.comm.copy(copies.back().data(), arena.data(), arena.size(), rank_.stream);
    }
    rank_.comm.synchronize(rank_.stream);
    return copies;
  }

  void compare(std::span<std::byte> got, const Buffer& expected) {
    if (got.empty()) return;
    const std::size_t words = got.size() / sizeof(u32);
    rank_.comm.launch(comparison()(TensorRef{got.data(), words}, TensorRef{expected.data(), words},
                                   TensorRef{verdict_.data(), 1}),
                      DType::i32, rank_.stream);
  }

  Rank& rank_;
  Batch batch_;
  std::vector<std::size_t> order_;
  Buffer verdict_;
  Buffer junk_;
  std::array<std::pair<Snapshot, Snapshot>, kInputSets> sets_;
  Queue::Replay replay_;
};

void soak(Rank& rank, std::size_t calls, std::uint64_t seed) {
  Random common(seed);
  Random own(seed * kMaxRanks + rank.index() + 1);
  const std::size_t pool_calls = std::clamp<std::size_t>(calls / 4, 1, kPoolCalls);
  Bystander bystander(rank);
  for (const Op op : {Op::send_recv, Op::barrier})
    rank.comm.prepare(op, DType::u8);  // For batches.
  std::size_t done = 0;
  while (done < calls) {
    std::vector<Call> pool(pool_calls);
    std::ranges::generate(pool, [&] { return random_call(common, rank.world()); });
    Pool checked(rank, pool, common.engine());
    for (std::size_t round = 0; round < kRoundsOfAPool && done < calls;
         ++round, done += pool_calls) {
      checked.run_round(common, own, bystander);
    }
    rank.barrier();
    if (rank.index() == 0) {
      fmt::print("{} calls on each of {} ranks on {}{}: none wrong\n", done, rank.world(),
                 rank.comm.device_name(), bystander.is_there() ? ", among cuBLASLt's" : "");
      std::fflush(stdout);
    }
  }
}

int run(int count, char** words) {
  const auto number = [&](int index, const char* what, std::int64_t most, std::int64_t otherwise) {
    return index < count ? text::parse_integer(words[index], what, 1, most) : otherwise;
  };
  const std::int64_t calls = number(1, "CALLS", INT64_MAX, 1'000'000);
  const auto world = static_cast<int>(number(2, "RANKS", kMaxRanks, kMaxRanks));
  const std::int64_t seed = number(3, "SEED", INT64_MAX, 1);
  // Under MPS, the GPU has no room for so many queues in each process.
  if (!bootstrap::has_launcher(environment_variable)) allow_many_streams();
  const Settings settings = settings_for({.workspace_bytes = kWorkspaceBytes});
  const auto body = [&](Rank& rank) { soak(rank, calls, seed); };
  if (bootstrap::has_launcher(environment_variable)) {
    run_launched_rank(settings, body);
  } else {
    run_ranks({world, settings, /*partition=*/true}, body);
  }
  return 0;
}

}  // namespace
}  // namespace jitccl::harness

int main(int count, char** words) try {
  return jitccl::harness::run(count, words);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
