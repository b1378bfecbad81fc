#include <doctest/doctest.h>

#include <algorithm>
#include <random>

#include "runtime/dispatch/gemm/plan.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/tuning/merge.hpp"
#include "tests/runtime/device_test.hpp"

namespace jitccl::test {

TEST_SUITE_BEGIN("host");

TEST_CASE("every GEMM gets a plan that fits the rank's share, from a reachable kernel") {
  std::mt19937_64 random(1);
  const auto gemms = operations(Kind::gemm);
  for (int round = 0; round < 3000; ++round) {
    const Operation& op = *gemms[random() % gemms.size()];
    Topology topology{jit::kFamilies[random() % jit::kFamilies.size()],
                      1 + static_cast<int>(random() % 8), static_cast<Placement>(random() % 2),
                      1 + static_cast<int>(random() % 304), random() % 2 == 0};
    if (topology.family == jit::Family::sm80) topology.shared_bytes = 99 * kKiB;
    const Request request{.bytes = random() % (std::size_t{2} << random() % 20),
                          .product = {16 * (1 + random() % 2000), 16, random() % 2 == 0}};
    const Plan chosen = plan(op, topology, request);
    CHECK(chosen.blocks >= 1);
    CHECK(chosen.blocks <= topology.max_blocks);
    CHECK(chosen.blocks % chosen.tiling.cluster == 0);
    CHECK(chosen.band >= 1);
    CHECK((chosen.tile_rows % 8 == 0 && chosen.tile_rows <= chosen.tiling.m));
    CHECK((chosen.tile_columns % (8 * chosen.tiling.cluster) == 0 &&
           chosen.tile_columns <= chosen.tiling.n));
    CHECK((chosen.tiling.cluster == 1 || !topology.contended));
    CHECK((chosen.tiling.cluster == 1 || chosen.method->algorithm == Algorithm::unfused));
    CHECK((topology.shared_bytes == 0 ||
           gemm::shared_bytes(topology.family, chosen.tiling, request.product.fp8) <=
               topology.shared_bytes));
    CHECK(std::ranges::count(gemm::reachable_choices(op, topology, request), chosen.choice()) == 1);
  }
}

TEST_CASE("fp8 is refused on a processor that cannot multiply it") {
  Topology topology{jit::Family::sm80};
  const Request request{.bytes = 64, .product = {64, 64, true}};
  topology.fit(jit::parse_target("sm89"));
  const Specialization kernel{Op::gemm,
                              Algorithm::unfused,
                              DType::f8_e4m3,
                              ReduceOp::sum,
                              1,
                              {.tiling = plan(operation(Op::gemm), topology, request).tiling}};
  topology.fit(jit::parse_target("sm86"));
  CHECK(error_of([&] { plan(operation(Op::gemm), topology, request); }).code() ==
        ErrorCode::unsupported);
  CHECK(mentions(error_of([&] { kernel_spec(jit::parse_target("sm86"), kernel); }),
                 "sm86 has no fp8 GEMM"));
}

TEST_CASE("few rows are pushed, more get the unfused pair, and the reason says so") {
  Topology topology{jit::Family::sm90, 8, Placement::separate, 132};
  const Operation& op = operation(Op::gemm_reduce_scatter);
  const auto algorithm_for = [&](std::size_t rows) {
    return plan(op, topology, {.bytes = rows, .product = {12288, 6144}}).method->algorithm;
  };
  CHECK(algorithm_for(16) == Algorithm::push);
  CHECK(algorithm_for(256) == Algorithm::unfused);
  CHECK(explain(op, topology, {.bytes = 256, .product = {12288, 6144}})
            .starts_with("the unfused pair, gemm and reduce_scatter"));
  CHECK(algorithm_for(4096) == Algorithm::fused);
  topology.mailbox_rows = 1024;
  CHECK(algorithm_for(16) == Algorithm::unfused);
}

TEST_CASE("the slower the link, the more computation fusing is worth") {
  const auto fuses = [](LinkKind link, std::size_t rows) {
    const Topology topology{.world = 8, .max_blocks = 132, .link = link};
    return plan(operation(Op::gemm_reduce_scatter), topology,
                {.bytes = rows, .product = {12288, 6144}})
               .method->algorithm == Algorithm::fused;
  };
  // A shard of 80 rows leaves much of a tile empty.
  CHECK_FALSE(fuses(LinkKind::nvswitch, 640));
  CHECK(fuses(LinkKind::pcie_switch, 640));
}

TEST_CASE("a narrow weight is spread over many multiprocessors, whatever the rows") {
  const Topology topology{jit::Family::sm90, 1, Placement::separate, 132};
  for (const Product product : {Product{1280, 8192}, {768, 4096}, {2880, 2048, true}}) {
    for (const std::size_t rows : {1, 16, 128, 1024}) {
      CHECK(plan(operation(Op::gemm), topology, {.bytes = rows, .product = product}).blocks >= 44);
    }
  }
}

TEST_CASE("a tuned tiling takes its own N, K and rows, and survives the tuning of another") {
  const tuning::Machine machine{"Some GPU", jit::Family::sm90, Placement::separate, 2};
  const Operation& op = operation(Op::all_gather_gemm);
  const Choice choice{.algorithm = Algorithm::fused, .tiling = {128, 192, 64, 3, 1}};
  const auto with = [&](const std::string& text, Product product, std::optional<Choice> found) {
    return tuning::merge(text, "t.json", machine, op,
                         std::array{tuning::Finding{BufferKind::plain, 33, 64, found, product}});
  };
  const std::string text = with(with("", {512, 256}, choice), {512, 128}, std::nullopt);
  const auto choice_for = [&](const std::string& file, std::size_t rows, Product product) {
    const Topology topology{
        .world = 2, .tuned_rules = tuning::parse_tuning(file, "t.json").profiles.at(0).rules};
    return plan(op, topology, {.bytes = rows, .product = product}).choice();
  };
  CHECK(choice_for(text, 64, {512, 256}) == choice);
  CHECK(choice_for(text, 66, {512, 256}) != choice);
  CHECK(choice_for(text, 64, {512, 128}) != choice);
  CHECK(choice_for(text, 64, {512, 256, true}) != choice);
  CHECK(choice_for(with(text, {512, 256}, std::nullopt), 64, {512, 256}) != choice);

  std::string wrong = text;
  wrong.replace(wrong.find("128x192x64"), 10, "128X200");
  const Error error = error_of([&] { tuning::parse_tuning(wrong, "t.json"); });
  CHECK_MESSAGE(mentions(error, "t.json:8: sm90 has no GEMM with tile 128x200"), error.what());
}

TEST_SUITE_END();

}  // namespace jitccl::test
