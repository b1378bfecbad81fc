// Ranks that differ in what bears on a result, though their messages have the same size.

#include "tests/runtime/gemm_test.hpp"
#include "tests/runtime/workers.hpp"

namespace jitccl::test {
namespace {

constexpr DType kType = DType::bf16;

struct Tensors {
  explicit Tensors(Rank& rank)
      : input(rank, random_matrix(kCount, 1)),
        weight(rank, random_matrix(kCount, 2)),
        bias(rank, random_matrix(kCount, 3)),
        output(rank, Matrix16(kCount)) {}

  static constexpr std::size_t kCount = 4096;
  DeviceArray<std::uint16_t> input;
  DeviceArray<std::uint16_t> weight;
  DeviceArray<std::uint16_t> bias;
  DeviceArray<std::uint16_t> output;
};

/// `call` works while `differs` is the same on all ranks, and fails once it is true on one alone.
void expect_mismatch(const std::function<void(Rank&, const Tensors&, bool differs)>& call,
                     std::string_view words = "disagree") {
  harness::run_ranks(setup(3), [&](Rank& rank) {
    const Tensors tensors(rank);
    for (const bool differs : {true, false}) call(rank, tensors, differs);
    rank.comm.synchronize(rank.stream);
    rank.barrier();
    const Error error = error_of([&] {
      call(rank, tensors, rank.index() == 2);
      rank.comm.synchronize(rank.stream);
    });
    CHECK_MESSAGE(error.code() == ErrorCode::mismatch, std::string(error.what()));
    CHECK_MESSAGE(mentions(error, words), std::string(error.what()));
    CHECK_MESSAGE(mentions(error, "rank 2"), std::string(error.what()));
    std::uint16_t first = 0;
    rank.engine.device->copy(&first, tensors.output.data(), sizeof first, rank.stream);
    rank.engine.device->synchronize(rank.stream);
    CHECK(first == 0xFFFF);
  });
}

/// The last element of `bias`, which a hash has to reach, depends on `differs`.
void vary(const Tensors& tensors, std::size_t count, bool differs) {
  Matrix16 values = random_matrix(Tensors::kCount, 3);
  values[count - 1] ^= differs ? 1 : 0;
  tensors.bias.write(values);
}

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("ranks that join or split different shapes of one size are told so") {
  NEEDS_DEVICE();
  const auto shape = [](bool differs) { return differs ? Shape{6, 12} : Shape{12, 6}; };
  expect_mismatch([&](Rank& rank, const Tensors& it, bool differs) {
    rank.comm.all_gather(it.input.data(), it.output.data(), shape(differs), kType, rank.stream);
  });
  expect_mismatch([&](Rank& rank, const Tensors& it, bool differs) {
    rank.comm.reduce_scatter(it.input.data(), it.output.data(), shape(differs), kType, rank.stream);
  });
  expect_mismatch([&](Rank& rank, const Tensors& it, bool differs) {
    rank.comm.all_to_all(it.input.data(), it.output.data(), shape(differs), kType, rank.stream);
  });
}

TEST_CASE("ranks with different settings of the norm are told so") {
  NEEDS_DEVICE();
  for (const int setting : {0, 1, 2}) {
    expect_mismatch([&](Rank& rank, const Tensors& it, bool differs) {
      rank.comm.all_reduce_rmsnorm(it.input.data(), it.output.data(), 2, 8, kType, rank.stream,
                                   {.weight = it.weight.data(),
                                    .residual = differs && setting == 0 ? it.bias.data() : nullptr,
                                    .epsilon = differs && setting == 1 ? 1e-5F : 1e-6F,
                                    .one_plus_weight = differs && setting == 2});
    });
  }
}

TEST_CASE("ranks whose overlaps have different dtypes of one size are told so") {
  NEEDS_DEVICE();
  expect_mismatch([](Rank& rank, const Tensors& it, bool differs) {
    rank.comm.overlap_all_gather_gemm(it.input.data(), it.output.data(), {6, 8, 8},
                                      differs ? DType::f16 : kType, rank.stream,
                                      [](const Chunk&) {});
  });
}

TEST_CASE("ranks whose all-reduce has an epilogue with different tensors are told so") {
  NEEDS_DEVICE();
  const Epilogue add("[](float x, i64 i, Tensor<T> bias) { return x + bias[i]; }");
  expect_mismatch(
      [&](Rank& rank, const Tensors& it, bool differs) {
        vary(it, 4001, differs);
        rank.comm.all_reduce(
            it.input.data(), it.output.data(), 4001, kType, rank.stream,
            {.algorithm = Algorithm::two_stage, .epilogue = add(TensorRef{it.bias.data(), 4001})});
      },
      "different values");
}

TEST_CASE("ranks that run different builds do not join") {
  NEEDS_DEVICE();
  const std::string group = Communicator::unique_group();
  harness::run_threads(2, [&](int rank) {
    Setup ranks = setup(2);
    if (rank == 1) ranks.settings.jit.templates.at("abi.cuh") += "\n";
    const Error error = error_of([&] { join_process(group, rank, ranks); });
    CHECK(error.code() == ErrorCode::mismatch);
    CHECK_MESSAGE(mentions(error, "different builds"), std::string(error.what()));
  });
}

TEST_CASE("a bad setting on one rank fails all, and they are told which") {
  NEEDS_DEVICE();
  const std::string group = Communicator::unique_group();
  harness::run_threads(2, [&](int rank) {
    const Options options{.workspace_bytes = rank == 1 ? 64 : 4 * kMiB};
    const Error error = error_of([&] { Communicator::join(group, rank, 2, options); });
    CHECK(error.code() == (rank == 1 ? ErrorCode::invalid_argument : ErrorCode::peer_failed));
    CHECK_MESSAGE(mentions(error, "workspace"), std::string(error.what()));
  });
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("gemm");

TEST_CASE("ranks whose GEMMs have different sides of one product are told so") {
  NEEDS_DEVICE();
  for (const Algorithm algorithm : {Algorithm::fused, Algorithm::unfused}) {
    const GemmOptions options{.algorithm = algorithm, .tiling = kSmallTile};
    expect_mismatch([&](Rank& rank, const Tensors& it, bool differs) {
      rank.comm.gemm_reduce_scatter(it.input.data(), it.weight.data(), it.output.data(),
                                    differs ? GemmShape{6, 16, 8} : GemmShape{12, 8, 8}, kType,
                                    rank.stream, options);
    });
    expect_mismatch([&](Rank& rank, const Tensors& it, bool differs) {
      rank.comm.all_gather_gemm(it.input.data(), it.weight.data(), it.output.data(),
                                differs ? GemmShape{6, 8, 16} : GemmShape{12, 8, 8}, kType,
                                rank.stream, options);
    });
  }
}

TEST_CASE("ranks whose gemm_all_reduce has different biases are told so") {
  NEEDS_DEVICE();
  for (const Algorithm algorithm : {Algorithm::fused, Algorithm::unfused}) {
    expect_mismatch(
        [&](Rank& rank, const Tensors& it, bool differs) {
          vary(it, 16, differs);
          rank.comm.gemm_all_reduce(
              it.input.data(), it.weight.data(), it.output.data(), {6, 16, 8}, kType, rank.stream,
              {.bias = it.bias.data(), .algorithm = algorithm, .tiling = kSmallTile});
        },
        "different values");
  }
}

TEST_SUITE_END();

}  // namespace jitccl::test
