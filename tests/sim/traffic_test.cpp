// What the algorithms for large messages put on each link of a mesh.

#include "runtime/device/sim/traffic.hpp"

#include "tests/runtime/device_test.hpp"

namespace jitccl::test {
namespace {

constexpr int kWorld = 8;
constexpr double kPeers = kWorld - 1;

/// With seven blocks, a rank can use all its links at once.
Setup on(LinkKind link) {
  Setup setup{kWorld, settings_for({.device = "sim:sm90", .workspace_bytes = 16 * kMiB})};
  return disguised(setup, [=](DeviceInfo& info) {
    info.multiprocessors = info.usable_multiprocessors = 7;
    info.links_to = [=](auto peers) { return std::vector(peers.size(), link); };
  });
}

struct Load {
  double bytes_a_rank = 0;
  double imbalance = 0;  ///< The busiest link over the mean, in the worst quarter.
};

Load load_of(LinkKind link, const Call& call) {
  std::optional<sim::Traffic> traffic;
  harness::run_ranks(on(link), [&](Rank& rank) {
    const Operation& op = operation(call.op);
    if (op.kind() == Kind::collective) {
      rank.engine.topology.tuned_rules[&op].emplace_back(Choice{call.algorithm, 64, 2});
    }
    Batch batch(rank, {call});
    if (rank.index() == 0) traffic.emplace();
    expect_none(batch.run(1));
  });
  Load load;
  for (const sim::Traffic::Bytes& quarter : traffic->in_parts(4)) {
    u64 total = 0;
    u64 most = 0;
    for (const auto& links : quarter) {
      for (const u64 bytes : links) {
        total += bytes;
        most = std::max(most, bytes);
      }
    }
    load.bytes_a_rank += static_cast<double>(total) / kWorld;
    load.imbalance = std::max(
        load.imbalance, static_cast<double>(most) * kWorld * kPeers / static_cast<double>(total));
  }
  return load;
}

Call fused(Op op, GemmShape shape) {
  return {.op = op,
          .algorithm = Algorithm::fused,
          .buffers = Buffers::registered,
          .gemm = {.shape = shape, .tiling = {64, 64}}};
}

TEST_SUITE_BEGIN("traffic");

// The factors are those of the table in docs/performance.md.
TEST_CASE("on a mesh, collectives send what the manual says, and over all links at once") {
  struct Row {
    Op op;
    Algorithm algorithm;
    std::size_t kibibytes;
    double factor;
  };
  using enum Algorithm;
  for (const Row& row : {Row{Op::all_reduce, one_stage, 16, kPeers},
                         Row{Op::all_reduce, two_stage, 64, 2 * kPeers / kWorld},
                         Row{Op::all_reduce, Algorithm::write, 64, 2 * kPeers / kWorld},
                         Row{Op::reduce_scatter, one_stage, 64, kPeers / kWorld},
                         Row{Op::all_gather, Algorithm::write, 8, kPeers},
                         Row{Op::all_to_all, Algorithm::write, 512, kPeers / kWorld},
                         Row{Op::broadcast, two_stage, 224, 1}}) {
    const Call call{.op = row.op,
                    .count = row.kibibytes * kKiB / 2,
                    .algorithm = row.algorithm,
                    .buffers = Buffers::registered};
    INFO(describe(call));
    const Load load = load_of(LinkKind::xgmi, call);
    CHECK(load.bytes_a_rank == row.factor * static_cast<double>(row.kibibytes * kKiB));
    CHECK(load.imbalance <= 1.25);
  }
}

TEST_CASE("so do the fused GEMMs, which behind a switch serve one peer after another") {
  constexpr GemmShape kWide{512, 448, 8};
  constexpr GemmShape kDeep{512, 8, 512};
  constexpr double kProduct = 2 * kWide.m * kWide.n * kPeers / kWorld;
  for (const auto& [call, bytes] :
       {std::pair(fused(Op::gemm_reduce_scatter, kWide), kProduct),
        {fused(Op::gemm_all_to_all, kWide), kProduct},
        {fused(Op::gemm_all_reduce, kWide), 2 * kProduct},
        {fused(Op::all_gather_gemm, kDeep), 2 * kDeep.m * kDeep.k * kPeers / kWorld}}) {
    const std::string text = describe(call);
    INFO(text);
    const Load load = load_of(LinkKind::nvlink, call);
    CHECK(load.bytes_a_rank == bytes);
    CHECK(load.imbalance <= 1.25);
  }
  CHECK(load_of(LinkKind::nvswitch, fused(Op::gemm_reduce_scatter, kWide)).imbalance > 3);
}

TEST_CASE("a token crosses a link once for each rank that needs it, and all links are busy") {
  for (const Op op : {Op::moe_dispatch, Op::moe_combine}) {
    for (const Algorithm algorithm : algorithms(op)) {
      // Each rank has one expert, and every token picks them all.
      const Call call{.op = op,
                      .count = 48 * kKiB,
                      .algorithm = algorithm,
                      .buffers = Buffers::registered,
                      .rows = 24,
                      .moe = {.top_k = kWorld, .experts = kWorld}};
      INFO(describe(call));
      const Load load = load_of(LinkKind::xgmi, call);
      const double tokens = kPeers * 2 * static_cast<double>(call.count);
      CHECK(load.bytes_a_rank >= tokens);
      CHECK(load.bytes_a_rank <= 1.05 * tokens);  // The routing and the flags add to it.
      CHECK(load.imbalance <= 1.25);
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace jitccl::test
