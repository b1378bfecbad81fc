// The GEMMs at sizes, and in numbers of kernels, that are beyond the simulator.

#include <barrier>
#include <cmath>
#include <thread>

#include "runtime/device/backend.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "tests/runtime/gemm_test.hpp"
#include "tests/support/skip.hpp"
#include "tools/harness/cublas.hpp"

namespace jitccl::test {

TEST_SUITE_BEGIN("gemm hardware");

TEST_CASE("every tiling works in both layouts, over several rounds of tiles") {
  NEEDS_DEVICE();
  Setup one = setup(1);
  one.settings.max_blocks = 6;
  harness::run_ranks(one, [](Rank& rank) {
    std::vector<Call> calls;
    for (Tiling tiling : tilings_of(rank, false)) {
      for (; tiling.cluster >= 1; --tiling.cluster) {
        for (const WeightLayout layout : {WeightLayout::nk, WeightLayout::kn}) {
          if (!gemm::suits(tiling, layout)) continue;
          calls.push_back(gemm_call(Op::gemm, {901, 1096, 1000}, Algorithm::automatic, tiling));
          calls.back().gemm.layout = layout;
        }
      }
    }
    expect_right(rank, calls);
  });
}

TEST_CASE("a token's bits depend neither on its batch nor on the tiling") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    constexpr GemmShape kShape{1024, 1280, 2048};
    for (const DType dtype : {DType::bf16, DType::f8_e4m3}) {
      if (gemm::is_fp8(dtype) && !rank.engine.topology.has_fp8_gemm) continue;
      // With the highest bit of each byte's exponent cleared, these are finite as fp8 too.
      const auto finite = [](Matrix16 values) {
        for (std::uint16_t& value : values) value &= 0xBFBF;
        return values;
      };
      const DeviceArray input(rank, finite(random_matrix(kShape.m * kShape.k, 1)));
      const DeviceArray weight(rank, finite(random_matrix(kShape.n * kShape.k, 2)));
      const DeviceArray output(rank, Matrix16(kShape.m * kShape.n));
      const auto product = [&](std::size_t m, const Tiling& tiling) {
        output.write(Matrix16(kShape.m * kShape.n));
        rank.comm.gemm(input.data(), weight.data(), output.data(), {m, kShape.n, kShape.k}, dtype,
                       rank.stream, {.tiling = tiling});
        Matrix16 rows = output.read();
        rows.resize(m * kShape.n);
        return rows;
      };
      const Matrix16 whole = product(kShape.m, {});
      std::vector<Tiling> tilings = tilings_of(rank, gemm::is_fp8(dtype));
      tilings.emplace_back();
      for (const Tiling& tiling : tilings) {
        for (const std::size_t m : {1, 20, 128, 300}) {
          const Matrix16 part = product(m, tiling);
          CHECK_MESSAGE(std::equal(part.begin(), part.end(), whole.begin()),
                        gemm::tile_name(tiling));
        }
      }
    }
  });
}

TEST_CASE("every tiling takes block scales, a gate and any number of columns") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    std::vector<Call> calls;
    for (const bool fp8 : {false, true}) {
      for (const Tiling& tiling : tilings_of(rank, fp8)) {
        for (const bool is_gated : {false, true}) {
          const GemmShape shape = is_gated ? GemmShape{150, 1536, 1152} : GemmShape{9, 50257, 656};
          Call& call = calls.emplace_back(gemm_call(Op::gemm, shape, Algorithm::automatic, tiling));
          call.dtype = fp8 ? DType::f8_e4m3 : DType::bf16;
          call.gemm.scales = harness::Scales::block;
          call.gemm.has_bias = true;
          call.gemm.is_gated = is_gated;
        }
      }
    }
    expect_right(rank, calls);
  });
}

TEST_CASE("large products of wholly random matrices agree with cuBLASLt") {
  NEEDS_DEVICE();
  harness::run_ranks(setup(1), [](Rank& rank) {
    if (!harness::CublasGemm::is_available(rank)) {
      skip("there is no cuBLASLt for this device");
      return;
    }
    for (const GemmShape shape : {GemmShape{4099, 4104, 3592}, {65, 6144, 4096}}) {
      // The results have a deviation of 1.
      const float bound = 3 / std::sqrt(static_cast<float>(shape.k));
      const DeviceArray input(rank, random_matrix(shape.m * shape.k, 1));
      const DeviceArray weight(rank, random_matrix(shape.n * shape.k, 2, bound));
      const DeviceArray ours(rank, Matrix16(shape.m * shape.n, 0x7F00));
      const DeviceArray theirs(rank, Matrix16(shape.m * shape.n));
      for (const WeightLayout layout : {WeightLayout::nk, WeightLayout::kn}) {
        rank.comm.gemm(input.data(), weight.data(), ours.data(), shape, DType::bf16, rank.stream,
                       {.layout = layout});
        const harness::CublasGemm reference(rank, shape, DType::bf16, layout);
        reference.enqueue(input.data(), weight.data(), theirs.data());
        CHECK(std::ranges::equal(ours.read(), theirs.read(), [](auto a, auto b) {
          return std::abs(widened(a) - widened(b)) <= 0x1p-7F * (std::abs(widened(b)) + 0.125F);
        }));
      }
    }
  });
}

TEST_CASE("the fused GEMMs work at real sizes with the dispatcher's own choices") {
  NEEDS_DEVICE();
  for (const std::size_t world : {2, 5, 8}) {
    std::vector<Call> calls;
    for (const Op op : kFusedOps) {
      for (const std::size_t rows : {std::size_t{1}, 8 * world, 16 * world - 1, 500 * world - 1}) {
        Call call = gemm_call(op, {rows, 4104, 1032}, Algorithm::automatic, {});
        call.gemm.keeps_input = call.gemm.has_bias = true;
        if (world == 5) call.buffers = Buffers::registered;
        calls.push_back(call);
      }
    }
    expect_right(partitioned(setup(static_cast<int>(world))), calls, /*in_graph=*/world == 2);
  }
}

TEST_CASE("a block's next tile may be several shards on, even with the largest tile") {
  NEEDS_DEVICE();
  std::vector<Call> calls(kFusedOps.size());
  std::ranges::transform(kFusedOps, calls.begin(), [](Op op) {
    return gemm_call(op, {2048, 1024, 1024}, Algorithm::fused, {});
  });
  harness::run_ranks(partitioned(setup(8)), [&](Rank& rank) {
    std::vector<Call> own = calls;
    for (Call& call : own) call.gemm.tiling = tilings_of(rank, false).front();
    expect_right(rank, own);
  });
}

TEST_CASE("at real sizes too, fusing and the tiling change no bit") {
  NEEDS_DEVICE();
  harness::run_ranks(partitioned(setup(2)), [](Rank& rank) {
    for (const Op op : kFusedOps) {
      CHECK_MESSAGE(matches_its_parts(rank, op, {2048, 4104, 1032}, {.algorithm = Algorithm::fused},
                                      kSmallTile),
                    operation(op).name);
    }
  });
}

TEST_CASE("the fused GEMMs work with 4, 6 and 7 ranks") {
  NEEDS_DEVICE();
  for (const std::size_t world : {4, 6, 7}) {
    std::vector<Call> calls(kFusedOps.size());
    std::ranges::transform(kFusedOps, calls.begin(),
                           [&](Op op) { return gemm_call(op, {131 * world, 1096, 520}); });
    expect_right(setup(static_cast<int>(world)), calls);
  }
}

TEST_CASE("two communicators get on, though their kernels start in either order on each GPU") {
  NEEDS_DEVICE();
  const Settings settings = setup(2).settings;
  const BackendChoice choice = choose_backend(settings.device, settings);
  std::vector<std::shared_ptr<Device>> devices;
  if (choice.backend->device_count() == 1)
    devices = choice.backend->open_partitions({choice.family}, 4);
  for (auto rank = static_cast<int>(devices.size()); rank < 4; ++rank) {
    devices.push_back(choice.backend->open({choice.family, rank % choice.backend->device_count()}));
  }
  const Call fused = gemm_call(Op::all_gather_gemm, {4096, 4096, 512}, Algorithm::fused, {});
  // As tensor parallelism has it with FSDP's prefetch, and with another fused GEMM.
  for (const Call& beside : {Call{.op = Op::all_gather, .count = 1 << 20}, fused}) {
    const std::string group = Communicator::unique_group();
    std::barrier all(4);
    harness::run_threads(4, [&](int index) {
      const std::shared_ptr<void> leave(nullptr, [&](void*) { all.arrive_and_drop(); });
      // Loading and freeing wait for the whole GPU, so the four take every step together.
      const auto step = [&](const auto& work) {
        all.arrive_and_wait();
        return work();
      };
      const auto join = [&](const std::string& name, int rank) {
        // Each partition stands for a GPU of its own.
        const std::shared_ptr<Device> device =
            std::make_shared<Disguised>(devices[index], [&](DeviceInfo& info) {
              info.multiprocessors = info.usable_multiprocessors;
              info.uuid[0] = static_cast<char>(index);
            });
        return Rank(std::make_shared<Engine>(bootstrap::Membership{group + name, rank, 2, rank},
                                             settings, [&] { return std::shared_ptr(device); }));
      };
      Rank row = step([&] { return join("row" + std::to_string(index / 2), index % 2); });
      Rank column = step([&] { return join("column" + std::to_string(index % 2), index / 2); });
      std::array batches{step([&] { return Batch(row, {fused}); }),
                         step([&] { return Batch(column, {beside}); })};
      for (const int turn : {0, 1}) {
        step([&] {
          if (index / 2 == turn) expect_none(batches[0].run(1));
        });
        step([&] {
          if (index % 2 == turn) expect_none(batches[1].run(1));
        });
      }
      for (Batch& batch : batches) step([&] { batch.load(2); });
      const int first = index == 1 || index == 2 ? 0 : 1;
      step([&] { batches.at(first).enqueue(); });
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      step([&] { batches.at(1 - first).enqueue(); });
      for (Rank* rank : {&row, &column}) rank->comm.synchronize(rank->stream);
      for (Batch& batch : batches) step([&] { expect_none(batch.verify()); });
      all.arrive_and_wait();
    });
  }
}

TEST_CASE("a product may pass 2^31 elements") {
  NEEDS_DEVICE();
  expect_right(setup(1), {gemm_call(Op::gemm, {66000, 32776, 8}, Algorithm::automatic, {})});
}

TEST_SUITE_END();

}  // namespace jitccl::test
