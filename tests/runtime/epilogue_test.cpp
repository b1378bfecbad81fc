// Users' epilogues.

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <fstream>
#include <numbers>

#include "tests/runtime/device_test.hpp"
#include "tests/support/device_array.hpp"
#include "tests/support/temp_dir.hpp"
#include "tools/harness/elements.hpp"

namespace jitccl::test {
namespace {

using Halves = std::vector<std::uint16_t>;
constexpr int kWorld = 3;
constexpr DType kType = DType::bf16;

/// Applying it twice, after the rounding, or with another index would all show.
const Epilogue& blend() {
  static const Epilogue epilogue(R"([](float x, i64 i, Tensor<T> other, float gain, int period) {
    return x * gain + other[i] + static_cast<float>(i % period);
  })");
  return epilogue;
}
constexpr float kGain = 1.3F;
constexpr int kPeriod = 7;

Halves halves(int owner, std::size_t count) {
  Halves values(count);
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = harness::element(11, owner, i, kType, Data::ordinary);
  }
  return values;
}

/// The results of `blend`, where element i reduces the inputs' elements `place(i)`.
Halves blended(const Halves& other, const std::function<std::size_t(std::size_t)>& place,
               float divisor = 1) {
  const auto wide = [](harness::Bits bits) {
    return static_cast<float>(harness::to_double(bits, kType));
  };
  Halves results(other.size());
  for (std::size_t i = 0; i < other.size(); ++i) {
    float sum = 0;
    for (int rank = 0; rank < kWorld; ++rank) {
      sum += wide(harness::element(11, rank, place(i), kType, Data::ordinary));
    }
    const volatile float scaled = sum / divisor * kGain;  // Not to be fused with the addition.
    results[i] =
        harness::from_double(scaled + wide(other[i]) + static_cast<float>(i % kPeriod), kType);
  }
  return results;
}

/// Makes a short message take several launches.
void shrink_workspace(Rank& rank) {
  Channel& channel = rank.engine.workspace.all;
  channel.sources.bank_packs = channel.sinks.bank_packs = channel.mailbox.bank_packs = 512;
}

void refusal(const std::function<void()>& work, std::string_view words) {
  const Error error = error_of(work);
  CHECK(error.code() == ErrorCode::invalid_argument);
  CHECK_MESSAGE(mentions(error, words), std::string(error.what()));
}

}  // namespace

TEST_SUITE_BEGIN("device");

TEST_CASE("an epilogue sees each unrounded sum once, under every algorithm of all_reduce") {
  NEEDS_DEVICE();
  constexpr std::size_t kCount = 9003;
  const Halves other = halves(kWorld, kCount);
  const Halves expected = blended(other, std::identity());
  harness::run_ranks(setup(kWorld), [&](Rank& rank) {
    shrink_workspace(rank);
    const Halves mine = halves(rank.index(), kCount);
    for (const std::size_t skew : {0, 1}) {
      const DeviceArray input(rank, mine, skew);
      const DeviceArray output(rank, other, skew);
      const DeviceArray residual(rank, other, skew);
      for (const Algorithm algorithm : algorithms()) {
        INFO("skew ", skew, ", algorithm ", static_cast<int>(algorithm));
        const auto call = [&](const DeviceArray<std::uint16_t>& to, TensorRef added) {
          rank.comm.all_reduce(
              input.data(), to.data(), kCount, kType, rank.stream,
              {.algorithm = algorithm, .epilogue = blend()(added, kGain, kPeriod)});
        };
        call(output, output.ref());
        CHECK(output.read() == expected);
        output.write(other);
        // In place, and in a graph whose handles have gone by the time that it runs.
        const auto replay = rank.queue->capture([&] { call(input, residual.ref()); });
        for (int run = 0; run < 2; ++run) {
          rank.barrier();
          replay();
          CHECK(input.read() == expected);
          input.write(mine);
        }
        rank.barrier();
      }
    }
  });
}

TEST_CASE("an epilogue is never given padding") {
  NEEDS_DEVICE();
  // The table has room only for the values in the data. The simulator reports any other access.
  const Epilogue look_up(
      "[](float x, i64 i, Tensor<float> table) { return table[static_cast<i64>(x) - 1000]; }");
  harness::run_ranks(setup(1), [&](Rank& rank) {
    const DeviceArray table(rank, std::vector<float>{5, 6, 7}, /*skew=*/1);
    const DeviceArray data(rank, std::vector<float>{1002, 1000, 1001});
    rank.comm.all_reduce(data.data(), data.data(), 3, DType::f32, rank.stream,
                         {.epilogue = look_up(table.ref())});
    CHECK(data.read() == std::vector<float>{7, 5, 6});
  });
}

TEST_CASE("an epilogue sees the right index in a tile that a ticket chose") {
  NEEDS_DEVICE();
  const Halves other = halves(kWorld, kTicketBytes / size_of(kType) + 3);
  const Halves expected = blended(other, std::identity());
  harness::run_ranks(setup(kWorld), [&](Rank& rank) {
    use_tickets(rank);
    const DeviceArray data(rank, halves(rank.index(), other.size()));
    const DeviceArray residual(rank, other);
    rank.comm.all_reduce(data.data(), data.data(), other.size(), kType, rank.stream,
                         {.epilogue = blend()(residual.ref(), kGain, kPeriod)});
    CHECK(data.read() == expected);
    rank.barrier();
  });
}

TEST_CASE("after reduce_scatter an epilogue counts the rank's own output, with its own tensors") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(kWorld), [](Rank& rank) {
    shrink_workspace(rank);
    constexpr std::size_t kRows = 9;
    for (const std::size_t width : {328, 333}) {
      const Halves other = halves(kWorld + rank.index(), kRows * width);
      const auto place = [&](std::size_t i) {
        return (i / width * kWorld + rank.index()) * width + i % width;
      };
      const DeviceArray input(rank, halves(rank.index(), kRows * width * kWorld));
      const DeviceArray added(rank, other);
      const DeviceArray output(rank, other);
      for (const Algorithm algorithm : algorithms(Op::reduce_scatter)) {
        output.write(other);
        rank.comm.reduce_scatter(
            input.data(), output.data(), {kRows, width * kWorld}, kType, rank.stream,
            {ReduceOp::avg, algorithm, 1, blend()(added.ref(), kGain, kPeriod)});
        CHECK(output.read() == blended(other, place, kWorld));
      }
    }
  });
}

TEST_CASE("the math functions are accurate, from subnormals to infinities") {
  NEEDS_DEVICE();
  const Epilogue function(R"([](float x, i64, int which) {
    const float all[] = {exp(x), log(x), tanh(x), sqrt(x), sigmoid(x), max(x, 0), min(abs(x), 6),
                         silu(x), gelu(x), gelu_tanh(x)};
    return all[which];
  })");
  const std::vector<double (*)(double)> references{
      [](double x) { return std::exp(x); },
      [](double x) { return std::log(x); },
      [](double x) { return std::tanh(x); },
      [](double x) { return std::sqrt(x); },
      [](double x) { return 1 / (1 + std::exp(-x)); },
      [](double x) { return x < 0 ? 0 : x; },
      [](double x) { return std::abs(x) > 6 ? 6 : std::abs(x); },
      [](double x) { return x / (1 + std::exp(-x)); },
      [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; },
      [](double x) { return x * (1 + std::tanh(0.7978845608 * x * (1 + 0.044715 * x * x))) / 2; },
  };
  constexpr std::size_t kFirstGelu = 8;
  std::vector<float> inputs{0, -0.0F, 1, INFINITY, -INFINITY, NAN};
  for (std::uint64_t bits = 1; bits >> 32 == 0; bits += 1'048'573) {
    inputs.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  }
  harness::run_ranks(setup(1), [&](Rank& rank) {
    const DeviceArray input(rank, inputs);
    const DeviceArray output(rank, inputs);
    for (std::size_t which = 0; which < references.size(); ++which) {
      rank.comm.all_reduce(input.data(), output.data(), inputs.size(), DType::f32, rank.stream,
                           {.algorithm = Algorithm::push, .epilogue = function(which)});
      const std::vector<float> results = output.read();
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const double exact = references[which](inputs[i]);
        const float got = results[i];
        if (got == static_cast<float>(exact) || (std::isnan(got) && std::isnan(exact))) continue;
        const double bound = 4e-7 * std::abs(which < kFirstGelu ? exact : inputs[i]) + 1e-36;
        if (std::abs(got - exact) <= bound && std::isfinite(exact)) continue;
        FAIL_CHECK(fmt::format("function {} of {} is {}, not {}", which, inputs[i], got, exact));
        break;
      }
    }
  });
}

TEST_CASE("a rank with another epilogue, scalar or tensor length is named") {
  NEEDS_DEVICE();
  for (int quarrel = 0; quarrel < 4; ++quarrel) {
    harness::run_ranks(setup(kWorld), [&](Rank& rank) {
      const DeviceArray data(rank, halves(0, 100));
      const DeviceArray other(rank, halves(1, 101));
      const auto call = [&](const Epilogue& epilogue) {
        rank.comm.all_reduce(data.data(), data.data(), 100, kType, rank.stream,
                             {.algorithm = Algorithm::push, .epilogue = epilogue});
        rank.comm.synchronize(rank.stream);
      };
      const Epilogue usual = blend()(other.ref(), kGain, kPeriod);
      const std::array odd{blend()(other.ref(), 2, kPeriod),
                           blend()(TensorRef{other.data(), 100}, kGain, kPeriod), Epilogue(),
                           Epilogue("[](float x, i64) { return -x; }")};
      // The last is found at first use, on the host; the others by the kernels.
      if (quarrel < 3) {
        call({});
        call(usual);
      }
      const Error error = error_of([&] { call(rank.index() == 2 ? odd.at(quarrel) : usual); });
      CHECK_MESSAGE(error.code() == ErrorCode::mismatch, error.what());
      CHECK_MESSAGE((error.rank() == 2) == (rank.index() != 2), "quarrel ", quarrel, ", rank ",
                    rank.index(), ": ", std::string(error.what()));
    });
  }
}

TEST_CASE("wrong arguments of an epilogue are refused by name, and the communicator goes on") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(kWorld), [](Rank& rank) {
    const DeviceArray data(rank, halves(0, 100));
    const auto refused = [&](const Epilogue& epilogue, std::string_view words,
                             DType dtype = kType) {
      const ReduceOptions options{.epilogue = epilogue};
      refusal(
          [&] { rank.comm.all_reduce(data.data(), data.data(), 8, dtype, rank.stream, options); },
          words);
    };
    const TensorRef apart{data.data() + 16, 8};
    refused(blend(), "takes 3 arguments (Tensor<T> other, float gain, int period)");
    refused(blend()(1, 2, 3), "argument 1 (Tensor<T> other)");
    refused(blend()(apart, apart, 3), "must be a number");
    refused(blend()(apart, 1e300, 3), "does not fit");
    refused(blend()(apart, 2, 1LL << 31), "does not fit");
    refused(blend()(apart, 2, 0.5), "must be an integer");
    refused(blend()(TensorRef{nullptr, 8}, 2, 3), "null pointer");
    refused(blend()(TensorRef{data.data() + 1, 8}, 2, 3), "overlaps the output");
    refused(blend()(TensorRef{data.data() + 17, 8}, 2, 3), "not aligned", DType::f32);
    refused(blend()(apart, 2, 3), "cannot follow all_reduce of i32", DType::i32);
    expect_right(rank, {{.count = 100}});
  });
}

TEST_CASE("the same text is one kernel wherever it stands, and its mistakes are told there") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(kWorld), [](Rank& rank) {
    const auto prepare = [&](const Epilogue& epilogue) {
      rank.comm.prepare(Op::all_reduce, kType,
                        {.algorithm = Algorithm::push, .epilogue = epilogue});
    };
    const int line = __LINE__;
    const Epilogue wrong(R"(
      [](float x, i64) {
        return x + misspelt;
      })");
    const Error error = error_of([&] { prepare(wrong); });
    CHECK(error.code() == ErrorCode::compile_failed);
    CHECK_MESSAGE(mentions(error, fmt::format("{}:{}:", __FILE__, line + 3)), error.what());
    CHECK(mentions(error, "misspelt"));
    const Epilogue unfinished("[](float x, i64) { if (x > 0) return x; }");
    CHECK(error_of([&] { prepare(unfinished); }).code() == ErrorCode::compile_failed);

    prepare(Epilogue("[](float x, i64) {\n  return -x;\n}"));
    const Counters before = rank.comm.counters();
    prepare(Epilogue("\xEF\xBB\xBF\r\n[](float x, i64) {\r\n  return -x;\r\n}\r\n", {"a.py", 9}));
    CHECK(rank.comm.counters().compiles == before.compiles);
    CHECK(rank.comm.counters().cache_hits == before.cache_hits);
  });
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("host");

TEST_CASE("a wrong declaration is refused at once, with its line") {
  const std::vector<std::pair<const char*, const char*>> epilogues{
      {"", "f:10: expected '['"},
      {"x + 1", "f:10: expected '['"},
      {"[&](float x, i64 i) {}", "found '&'"},
      {"\n[](float x,\n int i) {}", "f:12: expected 'i64'"},
      {"[](float x, i64 i, /* a,\n b */ double d) {}", "f:11: expected a parameter's type"},
      {"[](float x, i64 i, const float* p) {}", "use Tensor<TYPE>"},
      {"[](float x, i64 i, Output<T> o) {}", "found 'Output'"},
      {"[](float x, i64 i, float a = 1) {}", "no default"},
      {"[](float x, i64 i, Tensor<", "found the end"},
      {"[](float x, i64 i)\n{ return '}';", "f:11: this '{' is never closed"},
      {"[](float x, i64 i) { return x; }\n}", "f:11: this '}' closes nothing"},
      {"#include <cmath>\n[](float x, i64 i) {}", "no headers"},
  };
  for (const auto& row : epilogues) refusal([&] { Epilogue(row.first, {"f", 10}); }, row.second);
  const std::vector<std::pair<const char*, const char*>> kernels{
      {"// JITCCL_ENTRY\nvoid f();", "f:11: expected 'JITCCL_ENTRY'"},
      {"JITCCL_ENTRY void f();", "expected 'template'"},
      {"template <class T> JITCCL_ENTRY void f();", "'int World'"},
      {"template <int World, int N = 1 + 1> JITCCL_ENTRY void f();", "a decimal number"},
      {"template <int World> JITCCL_ENTRY void f(int n);", "expected 'Ranks'"},
      {"JITCCL_ENTRY\nJITCCL_ENTRY", "f:11: a second JITCCL_ENTRY"},
  };
  for (const auto& row : kernels) refusal([&] { CustomKernel(row.first, {"f", 10}); }, row.second);
  refusal([] { static_cast<void>(Epilogue::from_file("/no/such")); }, "cannot read /no/such");
  refusal([] { static_cast<void>(Epilogue()(1)); }, "has no code");
}

TEST_CASE("a text's line is found if it stands apart from the call, or the source has gone") {
  const TempDir folder;
  const std::string text = "[](float x,\nshort i) {}";
  std::ofstream(folder / "a.cpp") << "\nauto text = R\"(" << text
                                  << ")\";\n\n\nEpilogue e(text);\n";
  const jit::Origin call{folder / "a.cpp", 6, jit::Origin::call_end};
  refusal([&] { make_code(custom::Role::epilogue, text, call); }, "a.cpp:3:");
#line 100 "gone.cpp"
  const auto in_place = [] {
    const Epilogue epilogue(R"(
        [](float x,
           long i) {
        })");
  };
  refusal(in_place, "gone.cpp:103:");
}

TEST_SUITE_END();

}  // namespace jitccl::test
