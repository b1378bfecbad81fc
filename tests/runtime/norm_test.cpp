#include <cmath>
#include <cstring>

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {
namespace {

using harness::Fp8;

Call norm(std::size_t tokens, std::size_t hidden) {
  return {.op = Op::all_reduce_rmsnorm, .count = tokens * hidden, .rows = tokens};
}

std::vector<double> values_of(const harness::Operand& operand) {
  const std::size_t size = size_of(operand.dtype);
  std::vector<std::byte> bytes(operand.bytes);
  operand.content(1)(0, bytes);
  std::vector<double> values;
  for (std::size_t at = 0; at < bytes.size(); at += size) {
    harness::Bits bits = 0;
    std::memcpy(&bits, &bytes[at], size);
    values.push_back(size == 1 ? bits : harness::to_double(bits, operand.dtype));
  }
  return values;
}

}  // namespace

TEST_CASE("the norm's reference agrees with the textbook formula in fp64" *
          doctest::test_suite("host")) {
  Call call = norm(1, 2880);
  call.dtype = DType::f32;
  call.one_plus_weight = true;
  call.fp8 = Fp8::token_scales;
  const harness::Workload work = harness::workload(call, 0, {.world = 1});
  std::vector<double> row = values_of(work.inputs[0]);
  const std::vector<double> residual = values_of(work.inputs[1]);
  const std::vector<double> weight = values_of(work.inputs[2]);
  const std::vector<double> output = values_of(work.outputs[0]);
  const std::vector<double> fp8 = values_of(work.outputs[2]);
  const double scale = values_of(work.outputs[3]).at(0);
  double squares = 0;
  for (std::size_t i = 0; i < row.size(); ++i) squares += std::pow(row[i] += residual[i], 2);
  for (std::size_t i = 0; i < row.size(); ++i) {
    const double expected = row[i] / std::sqrt(squares / 2880 + 1e-5) * (1 + weight[i]);
    CHECK(std::abs(output[i] - expected) <= 1e-6 * std::abs(expected));
    const auto code = static_cast<int>(fp8[i]);
    const int exponent = code / 8 % 16;
    const double decoded =
        std::ldexp(code % 8 + (exponent != 0 ? 8 : 0), std::max(exponent, 1) - 10);
    CHECK(std::abs(decoded * scale - std::abs(expected)) <= std::abs(expected) / 15 + scale / 1024);
  }
  CHECK(harness::to_e4m3(1000, false) == 0x7E);
  CHECK(harness::to_e4m3(-1000, true) == 0xFF);
  CHECK(harness::to_e4m3(1, true) == 0x40);
  CHECK(harness::to_e4m3(-1e-9, true) == 0);
}

TEST_SUITE_BEGIN("device");

TEST_CASE("the fused norm gives the same bits under every algorithm, at any hidden size") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  int turn = 0;
  for (Call call : {norm(1, 8), norm(13, 512), norm(4, 2880), norm(2, 16384), norm(40, 72)}) {
    call.in_place = turn % 2 == 0;
    call.one_plus_weight = turn % 3 == 0;
    call.has_residual = turn != 2;
    call.offset = turn == 4 ? 1 : 0;
    call.fp8 = static_cast<Fp8>(++turn % 3);
    call.data = Data::awkward;
    append(calls, every_way(call));
  }
  expect_right(setup(3), calls);
}

TEST_CASE("the fused norm takes f16 and f32, with both kinds of fp8 scale") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (const Fp8 fp8 : {Fp8::static_scale, Fp8::token_scales}) {
    for (Call call : {norm(5, 1000), norm(1, 16384)}) {
      call.fp8 = fp8;
      for (const auto& [dtype, algorithm] :
           {std::pair(DType::f16, Algorithm::push), {DType::f32, Algorithm::two_stage}}) {
        call.dtype = dtype;
        call.algorithm = algorithm;
        calls.push_back(call);
      }
    }
  }
  expect_right(setup(2), calls);
}

TEST_CASE("the fused norm writes fp8 with a scale for each 128 columns") {
  NEEDS_DEVICE();
  Call call = norm(5, 640);
  call.fp8 = Fp8::block_scales;
  call.data = Data::awkward;
  std::vector<Call> calls = every_way(call);
  call.dtype = DType::f32;
  call.algorithm = Algorithm::two_stage;
  calls.push_back(call);
  expect_right(setup(2), calls);
}

TEST_CASE("the weight and the residual may each be in f32") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  int turn = 0;
  for (Call call : {norm(3, 1000), norm(5, 72), norm(1, 32768), norm(2, 520)}) {
    call.weight_is_f32 = turn != 1;
    call.residual_is_f32 = turn != 0;
    call.has_residual = turn != 3;
    call.in_place = turn == 1;
    call.offset = turn == 3 ? 1 : 0;
    call.fp8 = static_cast<Fp8>(++turn % 3);
    append(calls, every_way(call));
  }
  expect_right(setup(2), calls);
}

TEST_CASE("more tokens than the workspace holds go in pieces") {
  NEEDS_DEVICE();
  Setup ranks = setup(2);
  ranks.settings.workspace_bytes = kMinWorkspaceBytes;
  Call call = norm(67, 4096);
  call.fp8 = Fp8::token_scales;
  expect_right(ranks, every_way(call));
}

TEST_CASE("the longest row fits the smallest workspace") {
  NEEDS_DEVICE();
  Setup small = setup(8);
  small.settings.workspace_bytes = kMinWorkspaceBytes;
  expect_right(small, {{.op = Op::all_reduce_rmsnorm, .count = 32768, .dtype = DType::f32}});
}

TEST_CASE("a rank that stays away from the fused norm is named") {
  NEEDS_DEVICE();
  Call call = norm(3, 2048);
  call.algorithm = Algorithm::push_two_stage;
  harness::run_ranks(with_short_deadline(setup(3)), [&](Rank& rank) {
    Batch batch(rank, {call});
    expect_none(batch.run(1));
    if (rank.index() != 1) {
      batch.enqueue();
      rank.engine.device->synchronize(rank.stream);
    }
    rank.barrier();
    if (rank.index() != 1) CHECK(error_of([&] { rank.comm.check(); }).rank() == 1);
  });
}

TEST_CASE("the fused norm refuses what it cannot do") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    const Buffer buffer = rank.comm.allocate(4096);
    auto* const data = static_cast<float*>(buffer.data());
    const auto refused = [&](std::string_view text, std::size_t hidden, void* out,
                             const RmsNorm& options, DType dtype = DType::f32) {
      const Error error = error_of(
          [&] { rank.comm.all_reduce_rmsnorm(data, out, 2, hidden, dtype, rank.stream, options); });
      CHECK_MESSAGE(mentions(error, text), error.what());
    };
    const RmsNorm usual{.weight = data + 512};
    refused("multiple of 8", 12, data, usual);
    refused("32768", 32776, data, usual);
    refused("weight is a null pointer", 8, data, {});
    refused("output may be null only", 8, nullptr, usual);
    refused("exactly one", 8, data, {.weight = data + 512, .fp8_output = data + 256});
    refused("output and the residual_out overlap", 8, data,
            {.weight = data + 512, .residual_out = data});
    refused("needs residual_out", 8, data, {.weight = data + 512, .residual_is_f32 = true},
            DType::bf16);
    refused("f32, f16, bf16", 8, data, usual, DType::i32);
  });
}

TEST_SUITE_END();

TEST_CASE("the fused norm works at the shapes of real models" * doctest::test_suite("hardware")) {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  for (Call call : {norm(13, 512), norm(13, 2880), norm(17, 4096), norm(17, 7168), norm(19, 8192),
                    norm(1319, 2880)}) {
    call.fp8 = Fp8::token_scales;
    append(calls, every_way(call));
  }
  for (const int world : {2, 4, 8}) expect_right({world, settings_for({})}, calls);
}

}  // namespace jitccl::test
