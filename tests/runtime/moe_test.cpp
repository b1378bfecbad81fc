#include <bit>
#include <cmath>

#include "tests/runtime/device_test.hpp"
#include "tests/support/device_array.hpp"
#include "tools/harness/stopwatch.hpp"

namespace jitccl::test {
namespace {

using harness::MoeCall;

/// A dispatch and a combine of this shape, in every way.
std::vector<Call> exchanges(std::size_t capacity, std::size_t hidden, const MoeCall& moe,
                            Call call = {}) {
  std::vector<Call> calls;
  call.count = capacity * hidden;
  call.rows = capacity;
  call.moe = moe;
  for (const Op op : {Op::moe_dispatch, Op::moe_combine}) {
    call.op = op;
    append(calls, every_way(call));
  }
  return calls;
}

/// Two tokens of 8 values on each of two ranks. Rank r has expert r.
struct Exchange {
  explicit Exchange(Rank& own, const std::vector<int>& picks = {0, 1, 1, -1})
      : rank(own), ids(own, picks) {}

  [[nodiscard]] MoeDispatch routing() const {
    return {.experts = 2, .ids = ids.data(), .received_ids = received_ids.data()};
  }
  void dispatch(const MoeDispatch& options, MoeShape with = kShape) const {
    rank.comm.moe_dispatch(tokens.data(), received.data(), with, DType::f32, rank.stream, options);
  }
  void combine(const MoeCombine& options, MoeShape with = kShape) const {
    rank.comm.moe_combine(received.data(), tokens.data(), with, DType::f32, rank.stream, options);
  }
  /// The error of the calls so far. The next call or two must notice it on every rank.
  [[nodiscard]] Error failure() const {
    return error_of([&] {
      rank.comm.barrier(rank.stream);
      rank.comm.synchronize(rank.stream);
    });
  }

  static constexpr MoeShape kShape{2, 2, 8, 2};
  Rank& rank;
  DeviceArray<int> ids;
  DeviceArray<float> tokens{rank, std::vector<float>(16, 1)};
  DeviceArray<float> received{rank, std::vector<float>(32)};
  DeviceArray<int> received_ids{rank, std::vector<int>(8)};
  DeviceArray<int> rows{rank, std::vector<int>(8)};
  DeviceArray<int> counts{rank, {0}};
};

TEST_SUITE_BEGIN("device");

TEST_CASE("tokens reach their experts and come back, as a graph is replayed with new routing") {
  NEEDS_DEVICE();
  for (const int world : {1, 3}) {
    std::vector<Call> calls;
    for (const bool is_grouped : {false, true}) {
      append(calls, exchanges(5, 1064,
                              {.top_k = 3,
                               .experts = 7,
                               .is_ragged = true,
                               .is_grouped = is_grouped,
                               .alignment = 4,
                               .has_scales = true,
                               .ids_are_i64 = true},
                              {.data = Data::awkward}));
      append(calls,
             exchanges(4, 13, {.top_k = 2, .experts = 2, .is_grouped = is_grouped}, {.offset = 1}));
      append(calls, exchanges(70, 24, {.top_k = 2, .is_ragged = true, .is_grouped = is_grouped}));
      append(calls, exchanges(0, 8, {.is_grouped = is_grouped}));
    }
    expect_right(setup(world), calls, /*in_graph=*/true);
  }
}

TEST_CASE("the most experts and the largest top_k are grouped in order") {
  NEEDS_DEVICE();
  const MoeCall most{.top_k = 32, .experts = 3 * 1024, .is_skewed = true, .is_grouped = true};
  expect_right(setup(3), exchanges(20, 8, most));
}

TEST_CASE("tokens that are many times the workspace pass through it in pieces") {
  NEEDS_DEVICE();
  Setup ranks = setup(3);
  ranks.settings.workspace_bytes = kMinWorkspaceBytes;
  for (const bool is_grouped : {false, true}) {
    const MoeCall moe{.top_k = 2, .is_skewed = true, .is_grouped = is_grouped};
    std::vector<Call> calls = exchanges(40, 7168, moe);
    std::erase_if(calls, [](const Call& call) { return call.buffers != Buffers::plain; });
    expect_right(ranks, calls);
  }
}

TEST_CASE("prepare also loads the kernel that stands in for a push which does not fit") {
  NEEDS_DEVICE();
  Setup ranks = setup(2);
  ranks.settings.workspace_bytes = kMinWorkspaceBytes;
  harness::run_ranks(ranks, [](Rank& rank) {
    for (const Op op : {Op::moe_dispatch, Op::moe_combine}) {
      rank.comm.prepare(op, DType::bf16, {.algorithm = Algorithm::push});
      CHECK(rank.engine.kernels.has({op, Algorithm::write, DType::bf16, ReduceOp::sum, 2}));
    }
  });
}

TEST_CASE("the fused norm takes the weighted sum of grouped rows, with each kind of output") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Algorithm algorithm : algorithms(Op::moe_all_reduce_rmsnorm)) {
    calls.push_back({.op = Op::moe_all_reduce_rmsnorm,
                     .count = std::size_t{7} * 384,
                     .algorithm = algorithm,
                     .in_place = true,
                     .offset = calls.size() % 2,
                     .data = Data::awkward,
                     .rows = 7,
                     .fp8 = static_cast<harness::Fp8>(calls.size() % 4),
                     .moe = {.top_k = 5, .is_grouped = true}});
  }
  expect_right(setup(3), calls, /*in_graph=*/true);
}

TEST_CASE("the tuner can run each of these operations in a grid of its own") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    for (const Op op : {Op::moe_dispatch, Op::moe_combine, Op::moe_all_reduce_rmsnorm}) {
      constexpr std::size_t kBytes = std::size_t{3} * 56 * 2;
      harness::DeviceStopwatch stopwatch(rank, operation(op), DType::bf16, BufferKind::plain, {},
                                         {{kBytes, 56}});
      stopwatch.load(kBytes);
      CHECK(stopwatch.gives_right_results({algorithms(op).front(), 128, 2}));
    }
  });
}

TEST_CASE("an expert id out of range fails every rank, and names the one that had it") {
  NEEDS_DEVICE();
  using enum Algorithm;
  for (const auto& [id, algorithm] : {std::pair(2, push), {-2, push}, {2, one_stage}}) {
    harness::run_ranks(setup(2), [id = id, algorithm = algorithm](Rank& rank) {
      const Exchange it(rank, {0, 1, 1, rank.index() == 1 ? id : 0});
      MoeDispatch routing = it.routing();
      routing.algorithm = algorithm;
      it.dispatch(routing);
      const Error error = it.failure();
      CHECK_MESSAGE(mentions(error, "expert id"), error.what());
      CHECK(error.rank() == 1);
    });
  }
}

TEST_CASE("no token is dropped in silence") {
  NEEDS_DEVICE();
  const auto expect = [](std::string_view problem,
                         const std::function<void(const Exchange&)>& use) {
    harness::run_ranks(setup(2), [&](Rank& rank) {
      const Exchange it(rank);
      rank.comm.prepare(Op::moe_combine, DType::f32);
      use(it);
      const Error error = it.failure();
      CHECK_MESSAGE(mentions(error, problem), error.what());
    });
  };
  // Rank 1 gets four tokens.
  expect("a row that their buffer does not have", [](const Exchange& it) {
    MoeDispatch routing = it.routing();
    routing.rows = it.rows.data();
    routing.expert_counts = it.counts.data();
    routing.grouped_rows = 3;
    it.dispatch(routing);
  });
  expect("a row that their buffer does not have", [](const Exchange& it) {
    it.rows.write({0, 1, 2, 3, 4, -1, -1, -1});
    it.combine({.grouped = {.rows = it.rows.data(), .input_rows = 4}});
  });
  for (const Algorithm algorithm : algorithms(Op::moe_combine)) {
    expect("more tokens than it was told of", [=](const Exchange& it) {
      it.dispatch(it.routing());
      it.combine({.received_ids = it.received_ids.data(), .algorithm = algorithm}, {1, 2, 8, 2});
    });
  }
}

TEST_CASE("no NaN passes for an empty slot") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    const Exchange it(rank);
    it.dispatch(it.routing());
    for (u32 word = kEmptyWord - 3; word != 0; ++word) {
      it.received.write(std::vector(32, std::bit_cast<float>(word)));
      it.combine({.received_ids = it.received_ids.data(), .algorithm = Algorithm::push});
      CHECK(std::ranges::all_of(it.tokens.read(), [](float sum) { return std::isnan(sum); }));
    }
  });
}

TEST_CASE("ranks that differ in their capacity or their experts are told") {
  NEEDS_DEVICE();
  for (const bool in_experts : {false, true}) {
    harness::run_ranks(setup(2), [&](Rank& rank) {
      const Exchange it(rank);
      MoeDispatch routing = it.routing();
      routing.experts += in_experts ? rank.index() : 0;
      it.dispatch(routing, {1, in_experts ? 1U : 1U + rank.index(), 8, 2});
      CHECK(it.failure().code() == ErrorCode::mismatch);
    });
  }
}

TEST_CASE("a wrong dispatch or combine is refused with its cause, and the ranks stay in step") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    const Exchange it(rank);
    const auto refused = [&](std::string_view cause, MoeShape shape,
                             const std::function<void(MoeDispatch&)>& change) {
      MoeDispatch routing = it.routing();
      change(routing);
      const Error error = error_of([&] { it.dispatch(routing, shape); });
      CHECK_MESSAGE(mentions(error, cause), error.what());
    };
    const auto as_is = [](MoeDispatch&) {};
    const MoeShape usual = Exchange::kShape;
    refused("3 tokens, but the capacity is 2", {3, 2, 8, 2}, as_is);
    refused("top_k is 33", {2, 2, 8, 33}, as_is);
    refused("2^28", {2, std::size_t{1} << 62, 8, 2}, as_is);
    refused("1 to 2048", usual, [](auto& routing) { routing.experts = 2049; });
    refused("alignment is 0", usual, [](auto& routing) { routing.alignment = 0; });
    refused("need rows", usual, [&](auto& routing) { routing.expert_counts = it.counts.data(); });
    refused("overlap", usual, [&](auto& routing) { routing.ids = it.received_ids.data(); });
    refused("received_ids", usual, [](auto& routing) { routing.received_ids = nullptr; });
    CHECK(mentions(error_of([&] { it.combine({}); }), "received_ids"));
    CHECK(mentions(error_of([&] { it.combine({it.received_ids.data(), {it.rows.data()}}); }),
                   "either"));

    it.dispatch(it.routing());
    it.combine({it.received_ids.data()});
    const std::vector<float> sums = it.tokens.read();
    CHECK(sums.front() == 2);
    CHECK(sums.back() == 1);
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace jitccl::test
