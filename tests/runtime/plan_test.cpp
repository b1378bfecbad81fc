// The dispatcher and the reference arithmetic, which need no device.

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <random>

#include "runtime/base/names.hpp"
#include "runtime/engine/engine.hpp"
#include "tools/harness/elements.hpp"

namespace jitccl {

TEST_SUITE_BEGIN("host");

TEST_CASE("every call gets a plan that fits the rank's share, from a reachable algorithm") {
  std::mt19937_64 random(1);
  for (const Operation* op : operations(Kind::collective)) {
    for (int round = 0; round < 4000; ++round) {
      Topology topology{jit::kFamilies[random() % jit::kFamilies.size()],
                        1 + static_cast<int>(random() % 8), static_cast<Placement>(random() % 2),
                        1 + static_cast<int>(random() % 512)};
      topology.link = static_cast<LinkKind>(random() % 6);
      const Request request{random() % (std::size_t{2} << random() % 36),
                            static_cast<BufferKind>(random() % 3)};
      const Plan chosen = plan(*op, topology, request);
      CHECK(chosen.blocks >= 1);
      CHECK(chosen.blocks <= topology.max_blocks);
      CHECK(chosen.threads % wave_size(topology.family) == 0);
      CHECK(chosen.threads <= kMaxThreads);
      CHECK(request.bytes <= chosen.rule->max_bytes);
      CHECK(std::ranges::count(reachable_algorithms(*op, topology), chosen.method->algorithm) == 1);
    }
  }
}

TEST_CASE("gfx942 follows the published thresholds") {
  const auto pick = [](int world, std::size_t bytes) {
    return plan(operation(Op::all_reduce), {jit::Family::gfx942, world}, {bytes}).method->algorithm;
  };
  CHECK(pick(2, 64 * kMiB) == Algorithm::one_stage);
  CHECK(pick(4, 159 * kKiB) == Algorithm::one_stage);
  CHECK(pick(4, 160 * kKiB) == Algorithm::two_stage);
  CHECK(pick(8, 80 * kKiB) == Algorithm::two_stage);
  CHECK(pick(8, 4 * kMiB) == Algorithm::two_stage);
  CHECK(pick(8, 8 * kMiB) == Algorithm::write);
  CHECK(pick(6, 8 * kMiB) == Algorithm::two_stage);
}

TEST_CASE("on PCIe, no reduction loads from a peer, and only small ones push everything to all") {
  for (const jit::Family family : jit::kFamilies) {
    const Topology topology{.family = family, .world = 8, .link = LinkKind::pcie_switch};
    for (const Op id : {Op::all_reduce, Op::reduce_scatter, Op::all_reduce_rmsnorm}) {
      for (const Algorithm algorithm : reachable_algorithms(operation(id), topology)) {
        CHECK((algorithm == Algorithm::write ||
               operation(id).method(algorithm).input == Path::mailbox));
      }
    }
    CHECK(plan(operation(Op::all_reduce), topology, {64 * kKiB}).method->stages == 2);
  }
}

TEST_CASE("options out of range are refused") {
  CHECK(settings_for({}).workspace_bytes <= 128 * kMiB);
  CHECK_THROWS_WITH_AS(settings_for({.workspace_bytes = 4096}),
                       "the workspace must be from 2 MiB to 4 GiB, not 4 KiB", Error);
  CHECK_THROWS_AS(settings_for({.timeout = std::chrono::seconds(0)}), Error);
  CHECK_THROWS_AS(settings_for({.max_blocks = 0}), Error);
  CHECK_THROWS_AS(Communicator::join("group", 0, 9), Error);
  CHECK_THROWS_AS(Communicator::join(Communicator::unique_group(), 0, 1, {.device = "tpu"}), Error);
}

TEST_CASE("the reference rounds as the host's own arithmetic does") {
  std::mt19937 random(2);
  for (int round = 0; round < 20000; ++round) {
    const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(random() % 0x7F80'0001) |
                                            static_cast<std::uint32_t>(round % 2) << 31);
    CHECK(harness::from_double(value, DType::f32) == std::bit_cast<std::uint32_t>(value));
    const auto half = static_cast<_Float16>(value);
    CHECK(harness::from_double(value, DType::f16) == std::bit_cast<std::uint16_t>(half));
    CHECK(harness::to_double(std::bit_cast<std::uint16_t>(half), DType::f16) ==
          static_cast<double>(half));
  }
  CHECK(harness::from_double(1 + 0x1p-8, DType::bf16) == 0x3F80);
  CHECK(harness::from_double(1 + 0x3p-8, DType::bf16) == 0x3F82);
  CHECK(harness::from_double(-0.0, DType::bf16) == 0x8000);
}

TEST_CASE("the test data tells one order of addition from another") {
  int differences = 0;
  for (std::size_t i = 0; i < 1000; ++i) {
    std::array<harness::Bits, 4> column{};
    for (int rank = 0; rank < 4; ++rank) {
      column[rank] = harness::element(1, rank, i, DType::f32, harness::Data::ordinary);
    }
    const harness::Bits forwards = harness::reduce(column, DType::f32, ReduceOp::sum);
    std::ranges::reverse(column);
    differences += static_cast<int>(harness::reduce(column, DType::f32, ReduceOp::sum) != forwards);
  }
  CHECK(differences > 100);
}

TEST_SUITE_END();

}  // namespace jitccl
