// The dtypes and reductions beyond the usual ones.

#include "runtime/base/names.hpp"
#include "runtime/dispatch/registry.hpp"
#include "tests/runtime/device_test.hpp"
#include "tests/support/device_array.hpp"

namespace jitccl::test {
namespace {

using enum ReduceOp;

Call awkward(DType dtype, ReduceOp reduce, Algorithm algorithm) {
  return {.count = 3 * 343,
          .dtype = dtype,
          .reduce = reduce,
          .algorithm = algorithm,
          .data = Data::awkward};
}

template <class Value>
Value reduced(Rank& rank, std::array<Value, 3> by_rank, DType dtype, ReduceOp reduce) {
  const DeviceArray<Value> array(rank, {by_rank.at(rank.index())});
  rank.comm.all_reduce(array.data(), array.data(), 1, dtype, rank.stream, {.reduce = reduce});
  return array.read().front();
}

}  // namespace

TEST_SUITE_BEGIN("reductions");

TEST_CASE("every dtype and reduction is right at its extremes") {
  NEEDS_DEVICE();
  std::vector<Call> calls;
  const auto add = [&](DType dtype, std::initializer_list<ReduceOp> reductions) {
    for (const ReduceOp reduce : reductions) {
      const auto algorithms = kAllReduce.algorithms;
      calls.push_back(
          awkward(dtype, reduce, algorithms[calls.size() % algorithms.size()].algorithm));
    }
  };
  add(DType::f64, {sum, avg, max, min, product, premul_sum});
  add(DType::bf16, {product, premul_sum});
  add(DType::i64, {sum, avg, min, product, bit_xor});
  add(DType::u64, {avg, max});
  add(DType::u32, {min, bit_and});
  add(DType::i16, {avg, product});
  add(DType::u16, {max});
  add(DType::i8, {min, sum});
  add(DType::u8, {avg, bit_or});
  add(DType::boolean, {sum, product});
  calls.push_back(awkward(DType::f32, premul_sum, Algorithm::automatic));
  calls.back().op = Op::reduce_scatter;
  expect_right(setup(3), calls);
}

TEST_CASE("64-bit integers neither lose a word of all ones nor overflow") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(3), [](Rank& rank) {
    using Limits = std::numeric_limits<std::int64_t>;
    const auto of = [&](std::array<std::int64_t, 3> values, ReduceOp reduce) {
      return reduced(rank, values, DType::i64, reduce);
    };
    CHECK(of({-1, 0, 0}, sum) == -1);
    CHECK(of({5, Limits::min(), -7}, min) == Limits::min());
    CHECK(of({Limits::max(), Limits::max(), Limits::max()}, avg) == Limits::max());
    CHECK(of({6, -1, -1}, avg) == 1);
    CHECK(of({-6, 1, 1}, avg) == -1);
  });
}

TEST_CASE("a reduction that means nothing for a dtype is refused, as is a stray factor") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    const auto error = [&](DType dtype, const ReduceOptions& options) {
      return error_of(
          [&] { rank.comm.all_reduce(nullptr, nullptr, 0, dtype, rank.stream, options); });
    };
    CHECK(mentions(error(DType::f32, {.reduce = bit_or}), "of f32 does not take bit_or"));
    CHECK(mentions(error(DType::i32, {.reduce = premul_sum}), "does not take premul_sum"));
    CHECK(mentions(error(DType::boolean, {.reduce = avg}), "does not take avg"));
    CHECK(mentions(error(DType::f32, {.factor = 2}), "a factor needs premul_sum"));
  });
}

TEST_CASE("ranks that give different factors are told so") {
  NEEDS_DEVICE();
  harness::run_ranks(with_short_deadline(setup(3)), [](Rank& rank) {
    const DeviceArray<double> array(rank, {1});
    const Error error = error_of([&] {
      rank.comm.all_reduce(array.data(), array.data(), 1, DType::f64, rank.stream,
                           {.reduce = premul_sum, .factor = rank.index() == 2 ? 0.5 : 2});
      rank.comm.synchronize(rank.stream);
    });
    CHECK(error.code() == ErrorCode::mismatch);
  });
}

TEST_SUITE_END();

}  // namespace jitccl::test
