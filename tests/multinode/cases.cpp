#include "tests/multinode/cases.hpp"

#include <cmath>
#include <thread>

#include "tests/runtime/gemm_test.hpp"

namespace jitccl::test {
namespace {

constexpr DType kType = DType::bf16;

Matrix16 filled(std::size_t count, const std::function<double(std::size_t)>& value) {
  Matrix16 words(count);
  for (std::size_t i = 0; i < count; ++i) words[i] = harness::from_double(value(i), kType);
  return words;
}

constexpr std::size_t kUsualCount = 48 * 1024;  ///< Beyond the low-latency kernels.

void call(Rank& rank, const Buffer& buffer, Op op, std::size_t count, DType dtype) {
  void* const input = buffer.data();
  void* const output = static_cast<char*>(input) + buffer.size() / 2;
  if (op == Op::all_reduce) rank.comm.all_reduce(input, output, count, dtype, rank.stream);
  if (op == Op::reduce_scatter) rank.comm.reduce_scatter(input, output, count, dtype, rank.stream);
  if (op == Op::all_gather)
    rank.comm.all_gather(input, output, count / rank.world(), dtype, rank.stream);
  if (op == Op::broadcast) rank.comm.broadcast(input, output, count, dtype, 0, rank.stream);
}

Error error_of_call(Rank& rank, const Buffer& buffer, Op op, std::size_t count, DType dtype) {
  return error_of([&] {
    call(rank, buffer, op, count, dtype);
    rank.comm.synchronize(rank.stream);
  });
}

/// Of the output of `call`, as far as the smallest one reaches.
void expect_poison(Rank& rank, const Buffer& buffer) {
  std::vector<std::int32_t> got(240 / rank.world());
  rank.engine.device->copy(got.data(), static_cast<char*>(buffer.data()) + buffer.size() / 2,
                           got.size() * sizeof got[0], rank.stream);
  rank.engine.device->synchronize(rank.stream);
  CHECK(got == std::vector<std::int32_t>(got.size(), -1));
}

Buffer warmed_up(Rank& rank, Op op) {
  Buffer buffer = rank.comm.allocate(8 * kUsualCount);
  for (const DType dtype : {DType::i32, DType::f32}) call(rank, buffer, op, 48, dtype);
  rank.comm.synchronize(rank.stream);
  return buffer;
}

}  // namespace

std::vector<Call> exact_calls(int world) {
  const std::size_t rows = std::size_t{3} * 41 * world;
  std::vector<Call> calls{
      {.count = 0, .dtype = DType::i32},
      {.count = 1, .dtype = DType::i32, .offset = 1},
      {.count = 1024, .dtype = DType::i32, .buffers = Buffers::registered, .in_place = true},
      {.count = 1001, .reduce = ReduceOp::max, .in_place = true},
      // These hold NaNs, which win.
      {.count = 1001, .reduce = ReduceOp::max, .data = Data::awkward},
      {.op = Op::reduce_scatter,
       .count = rows,
       .dtype = DType::f32,
       .reduce = ReduceOp::min,
       .data = Data::awkward},
      // NCCL reduces the first two, and has none of the others.
      {.count = 77, .dtype = DType::i64, .reduce = ReduceOp::product},
      {.count = 77, .dtype = DType::u8, .reduce = ReduceOp::max},
      {.count = 77, .dtype = DType::i16},
      {.count = 77, .dtype = DType::boolean},
      {.count = 77, .dtype = DType::f64, .reduce = ReduceOp::min, .data = Data::awkward},
      {.op = Op::reduce_scatter, .count = rows, .dtype = DType::u32, .reduce = ReduceOp::bit_xor},
      {.op = Op::barrier}};
  for (const Op op : {Op::all_gather, Op::reduce_scatter, Op::all_to_all}) {
    const DType dtype = op == Op::reduce_scatter ? DType::i32 : DType::u8;
    append(calls,
           {{.op = op, .count = 0, .dtype = dtype},
            {.op = op, .count = rows, .dtype = dtype, .in_place = true},
            {.op = op, .count = rows, .dtype = dtype, .buffers = Buffers::registered, .rows = 3}});
  }
  for (const int peer : {1, world / 2, world - 1}) {
    append(calls, {{.op = Op::broadcast, .count = 333, .peer = peer},
                   {.op = Op::send_recv, .count = 333, .peer = peer}});
  }
  return calls;
}

std::vector<Call> large_calls(int world) {
  const std::size_t count = (270'000 / world + 1) * world;
  return {{.count = count + 1, .dtype = DType::i32},
          {.op = Op::all_gather, .count = count / world, .dtype = DType::i32},
          {.op = Op::reduce_scatter, .count = count, .dtype = DType::i32, .in_place = true},
          {.op = Op::all_to_all,
           .count = count / 5 / world * world * 5,
           .dtype = DType::i32,
           .in_place = true,
           .rows = 5}};
}

void expect_one_sum(Rank& rank) {
  constexpr std::size_t kCount = 1003;
  const auto term = [](int of, std::size_t i) {
    return harness::to_double(
        harness::from_double(std::sin(static_cast<double>(i * 17 + of)), kType), kType);
  };
  for (const ReduceOp reduce : {ReduceOp::sum, ReduceOp::avg, ReduceOp::premul_sum}) {
    const double factor = reduce == ReduceOp::premul_sum ? 0.25 : 1;
    const DeviceArray sums(rank,
                           filled(kCount, [&](std::size_t i) { return term(rank.index(), i); }));
    const DeviceArray all(rank, Matrix16(kCount * rank.world()));
    rank.comm.all_reduce(sums.data(), sums.data(), kCount, kType, rank.stream,
                         {.reduce = reduce, .factor = factor});
    rank.comm.all_gather(sums.data(), all.data(), kCount, kType, rank.stream);
    const Matrix16 got = all.read();
    const double scale = reduce == ReduceOp::avg ? rank.world() : 1 / factor;
    int wrong = 0;
    for (std::size_t i = 0; i < got.size(); ++i) {
      double exact = 0;
      for (int of = 0; of < rank.world(); ++of) exact += term(of, i % kCount);
      const double error = std::abs(harness::to_double(got[i], kType) * scale - exact);
      if (got[i] != got[i % kCount] || !(error < rank.world() / 128.0)) ++wrong;
    }
    CHECK(wrong == 0);
  }
}

void expect_composites(Rank& rank) {
  const std::size_t world = rank.world();
  const std::size_t own = rank.index();
  const double total = static_cast<double>(world * (world + 1)) / 2;
  const auto constant = [](std::size_t count, double value) {
    return filled(count, [=](std::size_t) { return value; });
  };
  Communicator& comm = rank.comm;

  // Row r of the input is r % 2 and then zeros, and the weight is the rank's number plus 1.
  const GemmShape shape{2 * world, 8, 8};
  const std::size_t count = shape.m * 8;
  const DeviceArray input(rank, filled(count, [](std::size_t i) { return i % 16 == 8 ? 1 : 0; }));
  const DeviceArray weight(rank, constant(64, static_cast<double>(own) + 1));
  const DeviceArray ones(rank, constant(count, 1));
  const DeviceArray output(rank, Matrix16(count));
  const auto expect_rows = [&](std::size_t first, double even, double odd) {
    Matrix16 got = output.read();
    got.resize(first);
    CHECK(got == filled(first, [&](std::size_t i) { return i / 8 % 2 == 0 ? even : odd; }));
    output.write(constant(count, 99));
  };
  const GemmOptions plain{.tiling = kSmallTile};
  const GemmOptions biased{.bias = ones.data(), .tiling = kSmallTile};
  comm.prepare(Op::gemm_all_reduce, shape, kType, biased);
  comm.gemm_all_reduce(input.data(), weight.data(), output.data(), shape, kType, rank.stream,
                       biased);
  expect_rows(count, 1, total + 1);
  comm.gemm_reduce_scatter(input.data(), weight.data(), output.data(), shape, kType, rank.stream,
                           plain);
  expect_rows(16, 0, total);
  comm.all_gather_gemm(input.data(), weight.data(), output.data(), shape, kType, rank.stream,
                       plain);
  expect_rows(count, 0, static_cast<double>(own) + 1);
  comm.gemm_all_to_all(input.data(), weight.data(), output.data(), shape, kType, rank.stream,
                       plain);
  CHECK(output.read() == filled(count, [](std::size_t i) { return i / 8 % 2 * (i / 16 + 1); }));

  comm.overlap_gemm_reduce_scatter(
      output.data(), shape, kType, rank.stream, [&](const Chunk& chunk) {
        comm.gemm(input.data(), weight.data(), chunk.output, {chunk.rows, chunk.columns, 8}, kType,
                  chunk.stream, plain);
      });
  expect_rows(16, 0, total);

  // The residual is the output, so the sum has to go elsewhere.
  const Epilogue add("[](float x, i64 i, Tensor<T> residual) { return x + residual[i]; }");
  comm.all_reduce(ones.data(), output.data(), count, kType, rank.stream,
                  {.epilogue = add(output.ref())});
  expect_rows(count, 99.0 + rank.world(), 99.0 + rank.world());
  comm.all_reduce_rmsnorm(ones.data(), output.data(), shape.m, 8, kType, rank.stream,
                          {.weight = weight.data()});
  expect_rows(count, static_cast<double>(own) + 1, static_cast<double>(own) + 1);

  CHECK(error_of([&] {
          comm.prepare(Op::all_reduce, DType::i32, {.reduce = ReduceOp::avg});
        }).code() == ErrorCode::unsupported);
}

void expect_abort_heard(Rank& rank) {
  const int last = rank.world() - 1;
  const Buffer buffer = warmed_up(rank, Op::all_reduce);
  if (rank.index() == last) {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));  // The others finish warming up.
    rank.comm.abort();
  }
  const Error error = error_of_call(rank, buffer, Op::all_reduce, kUsualCount, DType::i32);
  CHECK_MESSAGE(error.rank() == last, std::string(error.what()));
  expect_poison(rank, buffer);
}

void expect_late_rank_named(Rank& rank, Op op) {
  const int last = rank.world() - 1;
  const Buffer buffer = warmed_up(rank, op);
  if (rank.index() == last) return;
  const Error error = error_of_call(rank, buffer, op, kUsualCount, DType::i32);
  CHECK_MESSAGE(error.rank() == last, error.what());
  CHECK_MESSAGE(mentions(error, "rank " + std::to_string(last)), error.what());
  expect_poison(rank, buffer);
  CHECK(error_of([&] { rank.comm.barrier(rank.stream); }).rank() == last);
}

void expect_other_call_named(Rank& rank, Op op, int first_to_differ, bool differs_in_count) {
  const bool differs = rank.index() >= first_to_differ;
  const Buffer buffer = warmed_up(rank, op);
  const Error error = error_of_call(rank, buffer, op, differs && differs_in_count ? 480 : 240,
                                    differs && !differs_in_count ? DType::f32 : DType::i32);
  CHECK_MESSAGE(error.code() == ErrorCode::mismatch, error.what());
  bool names_one = false;
  for (int culprit = first_to_differ; culprit < rank.world(); ++culprit) {
    names_one = names_one || mentions(error, "rank " + std::to_string(culprit));
  }
  CHECK_MESSAGE(names_one, error.what());
  expect_poison(rank, buffer);
}

}  // namespace jitccl::test
