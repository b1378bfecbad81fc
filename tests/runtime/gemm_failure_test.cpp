// What the GEMMs refuse, and how they keep the promises about deadlines, graphs and streams.

#include "tests/runtime/gemm_test.hpp"

namespace jitccl::test {

TEST_SUITE_BEGIN("gemm");

TEST_CASE("a rank that stays away from a fused GEMM is named") {
  NEEDS_DEVICE();
  for (const Op op : {Op::all_gather_gemm, Op::gemm_all_reduce}) {
    harness::run_ranks(with_short_deadline(setup(3)), [&](Rank& rank) {
      Batch batch(rank, {gemm_call(op, {6, 8, 8})});
      expect_none(batch.run(1));
      if (rank.index() != 1) {
        batch.enqueue();
        expect_none(batch.verify_poison());
      }
      rank.barrier();
      if (rank.index() == 1) return;
      const Error error = error_of([&] { rank.comm.check(); });
      CHECK(error.code() == ErrorCode::timeout);
      CHECK_MESSAGE(error.rank() == 1, error.what());
    });
  }
}

TEST_CASE("a rank with another shape is named") {
  NEEDS_DEVICE();
  harness::run_ranks(with_short_deadline(setup(2)), [](Rank& rank) {
    Batch batch(rank, {gemm_call(Op::gemm_reduce_scatter, {6, 16, 8}),
                       gemm_call(Op::gemm_reduce_scatter, {4, 16, 8})});
    expect_none(batch.run(1));
    batch.enqueue(rank.index(), rank.stream);
    const Error error = error_of([&] { rank.comm.synchronize(rank.stream); });
    CHECK(error.code() == ErrorCode::mismatch);
    CHECK(error.rank() == 1 - rank.index());
  });
}

TEST_CASE("a fused GEMM gets on with whichever of its blocks are resident") {
  NEEDS_DEVICE();
  Setup ranks = setup(2);
  const bool is_simulated = ranks.settings.device.starts_with("sim");
  // More blocks than the device can hold stand for those that another stream's kernel keeps out.
  const int blocks = is_simulated ? 52 : kMaxBlocks;
  ranks.partition = !is_simulated;
  ranks = disguised(ranks, [&](DeviceInfo& info) {
    info.multiprocessors = 2 * blocks;
    info.usable_multiprocessors = blocks;
  });
  ranks.settings.workspace_bytes = 32 * kMiB;
  harness::run_ranks(ranks, [&](Rank& rank) {
    REQUIRE(rank.engine.topology.max_blocks == blocks);
    std::vector<Call> calls;
    for (const Op op : kFusedOps) {
      calls.push_back(gemm_call(op, {2, std::size_t{32} * blocks, 8}));
      calls.back().gemm.keeps_input = true;
    }
    expect_right(rank, calls);
  });
}

TEST_CASE("a graph keeps its workspace, which cannot grow during the capture") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    constexpr GemmShape kSmall{4, 16, 8};
    Batch small(rank, {gemm_call(Op::gemm_all_reduce, kSmall)});
    Batch large(rank, {gemm_call(Op::gemm_all_reduce, {40, 72, 8})});
    const auto replay_nothing = rank.queue->capture([&] {
      CHECK(mentions(error_of([&] { small.enqueue(); }), "call prepare with this shape"));
    });
    rank.comm.prepare(Op::gemm_all_reduce, kSmall, DType::bf16,
                      {.algorithm = Algorithm::fused, .tiling = kSmallTile});
    const auto replay = rank.queue->capture([&] { small.enqueue(); });
    expect_none(large.run(1));
    rank.comm.reclaim();
    small.load(2);
    replay();
    expect_none(small.verify());
    rank.barrier();
  });
}

TEST_CASE("GEMMs on two streams take turns at the workspace") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    std::vector<Call> calls;
    for (const Algorithm algorithm : {Algorithm::unfused, Algorithm::unfused, Algorithm::fused}) {
      for (const Op op : {Op::all_gather_gemm, Op::all_gather_gemm, Op::gemm_reduce_scatter}) {
        calls.push_back(gemm_call(op, {calls.size() < 3 ? 19U : 20U, 24, 24}, algorithm));
      }
    }
    Batch batch(rank, calls);
    batch.rehearse();
    const auto side = rank.comm.make_stream();
    batch.load(1);
    for (std::size_t call = 0; call < batch.size(); ++call) {
      batch.enqueue(call, call % 2 == 0 ? rank.stream : side.get());
    }
    expect_none(batch.verify());
  });
}

TEST_CASE("a plain GEMM needs no other rank, unless they share a context") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    Batch alone(rank, {gemm_call(Op::gemm, {5, 8, 8})});
    alone.load(1);
    if (rank.index() == 0 || rank.engine.topology.shares_context()) {
      alone.enqueue();
      expect_none(alone.verify());
    }
    // The same kernel, now loaded together.
    expect_right(rank, {gemm_call(Op::gemm_all_to_all, {4, 8, 8}, Algorithm::unfused)});
  });
}

TEST_CASE("a wrong GEMM is refused with its cause, and the communicator goes on") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    const Buffer buffer = rank.comm.allocate(4096);
    auto* const input = static_cast<std::byte*>(buffer.data());
    struct Case {
      const char* message;
      GemmShape shape{4, 16, 16};
      GemmOptions options{};
      DType dtype = DType::bf16;
      std::size_t output_at = 2048;
    };
    const float* const scale = reinterpret_cast<float*>(input);
    const Epilogue epilogue("[](float x, i64) { return x; }");
    const std::vector<Case> cases{
        {"n must be positive", {4, 0, 16}},
        {"n must be a positive multiple of 8 for a kn", {4, 12, 16}, {.layout = WeightLayout::kn}},
        {"multiple of 8 for the algorithm fused", {4, 12, 16}, {.algorithm = Algorithm::fused}},
        {"k must be a positive multiple of 8", {4, 16, 0}},
        {"k must be a positive multiple of 16", {4, 16, 8}, {}, DType::f8_e4m3},
        {"2 ranks cannot share 3 rows in shards of 1", {3, 16, 16}, {.shard_rows = 1}},
        {"only if the ranks share the rows evenly",
         {3, 16, 16},
         {.epilogue = epilogue, .algorithm = Algorithm::unfused}},
        {.message = "take a gate", .options = {.gated = true}},
        {.message = "a vector or blockwise",
         .options = {.input_scale = {scale, true, true}},
         .dtype = DType::f8_e4m3},
        {"above the limit", {std::size_t{1} << 63, 16, 16}},
        {.message = "Valid values: f16, bf16, f8_e4m3", .dtype = DType::f32},
        {.message = "[N, K]", .options = {.layout = WeightLayout::kn}, .dtype = DType::f8_e4m3},
        {.message = "only fp8 inputs take scales", .options = {.input_scale = {scale}}},
        {.message = "another dtype", .options = {.output_dtype = DType::f16}},
        {.message = "not both", .options = {.activation = Activation::gelu, .epilogue = epilogue}},
        {.message = "add the bias in the epilogue",
         .options = {.bias = input, .epilogue = epilogue, .algorithm = Algorithm::unfused}},
        {.message = "only all_gather_gemm", .options = {.gathered = input}},
        {.message = "Valid values: fused, unfused", .options = {.algorithm = Algorithm::write}},
        {.message = "64x64x", .options = {.tiling = {96, 96}}},
        {.message = "with 2 to", .options = {.tiling = {.stages = 1}}},
        {.message = "not aligned to 16 bytes", .output_at = 2056},
        {.message = "the output and the weight overlap", .output_at = 1024},
    };
    for (const Case& wrong : cases) {
      const Error error = error_of([&] {
        rank.comm.gemm_reduce_scatter(input, input + 1024, input + wrong.output_at, wrong.shape,
                                      wrong.dtype, rank.stream, wrong.options);
      });
      CHECK(error.code() == ErrorCode::invalid_argument);
      CHECK_MESSAGE(mentions(error, wrong.message), error.what());
    }
    expect_right(rank, {gemm_call(Op::gemm_reduce_scatter, {4, 16, 16})});
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
