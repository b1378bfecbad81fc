#include "tests/runtime/gemm_test.hpp"

#include "runtime/ops/gemm/enqueue.hpp"

namespace jitccl::test {

bool matches_its_parts(Rank& rank, Op op, GemmShape shape, const GemmOptions& fused_options,
                       const Tiling& plain_tiling) {
  constexpr DType kType = DType::bf16;
  const auto [m, n, k] = shape;
  const std::size_t world = rank.world();
  const DeviceArray input(
      rank, random_matrix(m * k / (op == Op::all_gather_gemm ? world : 1), rank.index()));
  const DeviceArray weight(rank, random_matrix(n * k, 8 + rank.index()));
  const DeviceArray middle(rank, Matrix16(m * std::max(n, k)));
  const std::size_t count = m * n / (op == Op::gemm_reduce_scatter ? world : 1);
  const DeviceArray apart(rank, Matrix16(count, 1));
  const DeviceArray fused(rank, Matrix16(count, 2));
  Communicator& comm = rank.comm;
  const GemmOptions plain{.tiling = plain_tiling};
  if (op == Op::all_gather_gemm) {
    comm.all_gather(input.data(), middle.data(), input.ref().count, kType, rank.stream);
    comm.gemm(middle.data(), weight.data(), apart.data(), shape, kType, rank.stream, plain);
  } else {
    comm.gemm(input.data(), weight.data(), middle.data(), shape, kType, rank.stream, plain);
    if (op == Op::gemm_all_to_all)
      comm.all_to_all(middle.data(), apart.data(), m * n, kType, rank.stream);
    if (op == Op::gemm_all_reduce)
      comm.all_reduce(middle.data(), apart.data(), m * n, kType, rank.stream);
    if (op == Op::gemm_reduce_scatter) {
      comm.reduce_scatter(middle.data(), apart.data(), m * n, kType, rank.stream);
    }
  }
  gemm::submit(comm, op, input.data(), weight.data(), fused.data(), shape, kType, rank.stream,
               fused_options);
  const bool same = fused.read() == apart.read();
  rank.barrier();
  return same;
}

TEST_SUITE_BEGIN("gemm");

TEST_CASE("every tiling multiplies ragged shapes, in both dtypes and layouts") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    std::vector<Call> calls;
    for (const bool fp8 : {false, true}) {
      for (const Tiling& tiling : tilings_of(rank, fp8)) {
        // More steps than stages, and a second tile each way.
        const GemmShape shape{static_cast<std::size_t>(tiling.m + 3),
                              static_cast<std::size_t>(tiling.n + 16),
                              static_cast<std::size_t>(std::min(tiling.stages, 4) * tiling.k + 16)};
        Call call = gemm_call(Op::gemm, shape, Algorithm::automatic, tiling);
        const std::size_t turn = calls.size();
        call.dtype = fp8 ? DType::f8_e4m3 : turn / 2 % 2 == 0 ? DType::bf16 : DType::f16;
        if (!fp8 && turn % 2 == 1 && gemm::suits(tiling, WeightLayout::kn))
          call.gemm.layout = WeightLayout::kn;
        call.gemm.fp8_output = turn % 2 == 0 ? DType::bf16 : DType::f16;
        call.gemm.scales = static_cast<harness::Scales>(turn % 3);
        calls.push_back(call);
      }
    }
    for (const GemmShape shape :
         {GemmShape{1, 8, 8}, {0, 8, 8}, {64, 64, 64}, {3, 8, 1000}, {700, 72, 8}}) {
      calls.push_back(gemm_call(Op::gemm, shape));
    }
    expect_right(rank, calls);
  });
}

TEST_CASE("the fused GEMMs work with 1, 2, 3 and 8 ranks, eagerly and in graphs") {
  NEEDS_DEVICE();
  for (const std::size_t world : {1, 2, 3, 8}) {
    CAPTURE(world);
    std::vector<Call> calls;
    for (const Op op : kFusedOps) {
      // An all-reduce takes any number of rows, so that its last shards may be empty.
      const std::size_t m = world == 8 ? (op == Op::gemm_all_reduce ? 11 : 16) : 67 * world;
      Call call = gemm_call(op, {m, world == 8 ? 8U : 72U, 24});
      calls.push_back(call);
      call.buffers = Buffers::registered;
      call.gemm.has_bias = call.gemm.keeps_input = true;
      calls.push_back(call);
      call.gemm.shape.m = 0;
      calls.push_back(call);
    }
    Setup ranks = setup(static_cast<int>(world));
    ranks.settings.transport = world == 3 ? Transport::vmm : Transport::ipc;
    expect_right(ranks, calls, /*in_graph=*/world == 2);
  }
}

TEST_CASE("an activation follows the bias, once, whether the call is fused or not") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const auto& [op, activation] : {std::pair(Op::all_gather_gemm, Activation::gelu),
                                       {Op::gemm_reduce_scatter, Activation::silu},
                                       {Op::gemm_all_to_all, Activation::gelu},
                                       {Op::gemm_all_reduce, Activation::gelu_tanh}}) {
    for (const Algorithm algorithm : algorithms(op)) {
      Call call = gemm_call(op, {18, 72, 40}, algorithm);
      call.gemm.activation = activation;
      for (const bool has_bias : {false, true}) {
        call.gemm.has_bias = call.gemm.keeps_input = has_bias;
        calls.push_back(call);
      }
    }
  }
  expect_right(setup(2), calls);
}

TEST_CASE("a fused result has the bits of the plain GEMM and the plain collective") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    for (const Op op : kFusedOps) {
      CHECK_MESSAGE(
          matches_its_parts(rank, op, {15, 72, 136},
                            {.algorithm = Algorithm::fused, .tiling = kSmallTile}, {64, 128}),
          operation(op).name);
    }
  });
}

TEST_CASE("a snippet sees each element's sum once, with its index, and may read the output there") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    constexpr GemmShape kShape{6, 16, 8};
    constexpr std::size_t kCount = kShape.m * kShape.n;
    constexpr std::uint16_t kOne = 0x3F80;
    const Epilogue snippet("[](float x, i64 i, Tensor<T> t, float a) { return a * x + i + t[i]; }");
    const DeviceArray ones(rank, Matrix16(kShape.n * kShape.k, kOne));
    const DeviceArray output(rank, Matrix16(kCount));
    for (const Op op : {Op::gemm_reduce_scatter, Op::gemm_all_reduce}) {
      // With a bias as well, only the fused kernel will do.
      for (const bool has_bias : {false, true}) {
        const std::size_t count = op == Op::gemm_all_reduce ? kCount : kCount / 2;
        output.write(Matrix16(kCount, kOne));
        gemm::submit(rank.comm, op, ones.data(), ones.data(), output.data(), kShape, DType::bf16,
                     rank.stream,
                     {.bias = has_bias ? ones.data() : nullptr,
                      .epilogue = snippet(TensorRef{output.data(), count}, 2),
                      .tiling = kSmallTile});
        const Matrix16 got = output.read();
        std::size_t wrong = 0;
        for (std::size_t i = 0; i < count; ++i) {
          wrong += widened(got[i]) == 2 * (has_bias ? 17 : 16) + static_cast<float>(i) + 1 ? 0 : 1;
        }
        CHECK_MESSAGE(wrong == 0, operation(op).name);
      }
    }
    rank.barrier();
  });
}

TEST_CASE("a push gives the bits of the plain GEMM and the plain collective") {
  NEEDS_DEVICE();
  const GemmOptions pushed{.algorithm = Algorithm::push, .tiling = kSmallTile};
  for (const int world : {2, 3}) {
    harness::run_ranks(setup(world), [&](Rank& rank) {
      for (const Op op : {Op::gemm_reduce_scatter, Op::gemm_all_reduce}) {
        CHECK(matches_its_parts(rank, op, {18, 136, 72}, pushed, {64, 128}));
      }
      std::vector<Call> calls;
      for (const std::size_t m : {70, 0, 4, 1}) {
        for (const Op op : {Op::gemm_reduce_scatter, Op::gemm_all_reduce}) {
          calls.push_back(gemm_call(op, {m, 72, 8}, Algorithm::push));
          calls.back().gemm.has_bias = true;
          calls.push_back({.count = 100, .algorithm = Algorithm::push});  // It shares the mailbox.
        }
      }
      expect_right(rank, calls);
    });
  }
}

TEST_CASE("the last ranks may have fewer rows, or none") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Op op : {Op::all_gather_gemm, Op::gemm_reduce_scatter, Op::gemm_all_to_all}) {
    for (const Algorithm algorithm : {Algorithm::fused, Algorithm::unfused}) {
      for (const auto& [m, shard_rows] : {std::pair(1U, 0U), {200U, 0U}, {10U, 6U}}) {
        Call& call = calls.emplace_back(gemm_call(op, {m, 24, 16}, algorithm));
        call.gemm.shard_rows = shard_rows;
        call.gemm.has_bias = call.gemm.keeps_input = m != 1;
        call.in_place = m == 10;
        if (m == 200) call.buffers = Buffers::registered;
      }
    }
  }
  expect_right(setup(3), calls);
}

TEST_CASE("a product may have any number of columns") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Op op : {Op::gemm, Op::all_gather_gemm, Op::gemm_reduce_scatter, Op::gemm_all_to_all,
                      Op::gemm_all_reduce}) {
    const Algorithm algorithm = op == Op::all_gather_gemm ? Algorithm::fused : Algorithm::automatic;
    for (const std::size_t n : {1, 77}) {
      calls.push_back(gemm_call(op, {n == 1 ? 6U : 19U, n, 24}, algorithm));
      calls.back().gemm.has_bias = n != 1;
    }
  }
  expect_right(setup(2), calls);
}

TEST_CASE("a gate multiplies the activation of the first half by the second") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Call& plain : {gemm_call(Op::gemm, {70, 144, 24}), gemm_call(Op::gemm, {3, 134, 24}),
                            gemm_call(Op::all_gather_gemm, {9, 400, 24}),
                            gemm_call(Op::all_gather_gemm, {8, 16, 24}, Algorithm::unfused)}) {
    Call& call = calls.emplace_back(plain);
    call.gemm.is_gated = true;
    call.gemm.has_bias = calls.size() != 4;
    call.gemm.activation = Activation::gelu;
  }
  calls.push_back(calls.front());
  calls.back().gemm.layout = WeightLayout::kn;
  calls.back().gemm.activation = Activation::none;
  expect_right(setup(2), calls);
}

TEST_CASE("block scales apply in all five operations, and are gathered with their rows") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    if (!rank.engine.topology.has_fp8_gemm) return;  // The next case has the refusal.
    std::vector<Call> calls{gemm_call(Op::gemm, {3, 512, 272}),
                            gemm_call(Op::all_gather_gemm, {5, 136, 144}),
                            gemm_call(Op::all_gather_gemm, {6, 136, 144}, Algorithm::unfused),
                            gemm_call(Op::gemm_reduce_scatter, {6, 136, 144}),
                            gemm_call(Op::gemm_all_to_all, {6, 130, 144}, Algorithm::unfused),
                            gemm_call(Op::gemm_all_reduce, {3, 136, 144}, Algorithm::push)};
    calls.front().gemm.is_gated = true;
    calls.push_back(calls[1]);
    for (Call& call : calls) {
      call.dtype = DType::f8_e4m3;
      call.gemm.scales = harness::Scales::block;
      call.gemm.keeps_input = &call != &calls.back();
    }
    expect_right(rank, calls);
  });
}

TEST_CASE("fp8 is scaled before it is exchanged") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(2), [](Rank& rank) {
    std::vector<Call> calls;
    for (const Op op : {Op::all_gather_gemm, Op::gemm_reduce_scatter}) {
      for (const Algorithm algorithm : algorithms(op)) {
        Call& call = calls.emplace_back(gemm_call(op, {22, 80, 144}, algorithm));
        call.dtype = DType::f8_e4m3;
        call.gemm.scales = harness::Scales::vector;
        call.gemm.keeps_input = true;
      }
    }
    if (rank.engine.topology.has_fp8_gemm) {
      expect_right(rank, calls);
      return;
    }
    Batch batch(rank, calls);
    const Error error = error_of([&] { batch.enqueue(); });
    CHECK(error.code() == ErrorCode::unsupported);
    CHECK(mentions(error, "has no fp8 GEMM"));
  });
}

TEST_CASE("seeded random sequences of GEMMs and collectives give right results") {
  NEEDS_DEVICE();
  for (std::uint64_t seed = 1; seed <= 2; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    Setup ranks = setup(static_cast<int>(seed) + 1);
    ranks.settings.max_blocks = static_cast<int>(4 - seed);
    std::vector<Call> calls;
    for (int round = 0; round < 12; ++round) {
      const GemmShape shape{ranks.world * (random() % (std::size_t{8} << random() % 5)),
                            8 * (1 + random() % 12), 8 * (1 + random() % 9)};
      Call call = gemm_call(kFusedOps[random() % 4], shape,
                            random() % 4 == 0 ? Algorithm::unfused : Algorithm::fused);
      call.buffers = static_cast<Buffers>(random() % 5);
      call.in_place = random() % 3 == 0;
      call.gemm.keeps_input = random() % 2 == 0;
      calls.push_back(call);
      if (random() % 2 == 0) calls.push_back({.count = random() % 3000});
    }
    expect_right(ranks, calls);
  }
}

TEST_SUITE_END();

}  // namespace jitccl::test
